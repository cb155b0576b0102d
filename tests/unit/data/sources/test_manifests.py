"""Label files as public sets publish them, and as spreadsheets save them again."""

import re
import shlex
import zipfile
from pathlib import Path

import openpyxl
import pytest
from samples import ROOT, as_read, command, split_of, suggested, write_domains, write_picture

from fl_sim import InputError
from fl_sim.utils import limits

NUMBERS = range(24)
KINDS = {str(n): "ab"[n % 2] for n in NUMBERS}


def read(data="labels.csv", **settings):
    return split_of(data=data, **{"clients": 1, "min_samples": 2} | settings)


def refusal(*arguments, **settings):
    with pytest.raises(InputError) as caught:
        read(*arguments, **settings)
    return str(caught.value)


def write(header, row, image="{n}.png", file="labels.csv"):
    """`row` and `image` have n, the class c, and a and b that mark it."""
    values = [{"n": n, "c": "ab"[n % 2], "a": 1 - n % 2, "b": n % 2, "p": n // 4} for n in NUMBERS]
    for one in values:
        write_picture(image.format(**one))
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("\n".join([header, *(row.format(**one) for one in values)]).lstrip())


def save_workbook(*sheets, file="labels.xlsx"):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("lesion_id,image_id,dx,age", "L{p},{n},{c},50"),
        ("Export of March\n\nFile Name;Diagnosis;Site", "{n}.png;{c};oslo"),
        ("image,a,b,unknown", "{n},{a}.0,{b}.0,0.0"),
        ("image\ta\tb", "{n}\t{a}.000000e+00\t{b}"),
    ],
)
def test_the_flag_that_is_offered_for_another_header_reads_the_file(header, row):
    write(header, row, "part{p}/{n}.png")
    assert repr(re.split("[,;\t]", header.splitlines()[-1])[1]) in refusal()
    found = as_read(read(**suggested(refusal())))
    assert {path.removesuffix(".png"): name for path, name in found.items()} == KINDS


def test_a_path_is_built_from_columns_whose_zeros_a_spreadsheet_dropped():
    write("patient,x,tumor,split", "{p},{n}.0,{c},0", "patches/p_{p:03}/x_{n}.png")
    columns = "path=p_{patient:03}/x_{X},label=tumor,group=patient"
    expected = {f"p_{n // 4:03}/x_{n}": ("ab"[n % 2], str(n // 4)) for n in NUMBERS}
    assert as_read(read(columns=columns), "group") == expected
    assert "p_0/x_0: No such file" in refusal(columns=columns.replace(":03", ""))


@pytest.mark.parametrize("row", ["my scans/{n}.png {b}", "my scans/{n}.png,{b}", "{n}.png\t{b}"])
def test_a_list_with_no_header_loses_no_row_and_classes_names_its_numbers(row):
    write("", row, "my scans/{n}.png", "list.txt")
    found = as_read(read("list.txt", classes="a,b"))
    assert {Path(path).stem: name for path, name in found.items()} == KINDS


def test_a_wider_list_is_read_by_its_columns_numbers():
    write("", "p{p} {n}.png {a} {b}", file="list.txt")
    found = as_read(read("list.txt", columns="path=2,label=3..4,group=1"), "group")
    assert found["5.png"] == ("4", "p1")


def test_a_list_in_another_order_is_offered_its_columns_numbers():
    write("", "{c},{n}.png")
    assert as_read(read(**suggested(refusal())))["5.png"] == "b"


def test_numbers_from_1_are_not_named_as_if_from_0():
    write("path,label", "{n}.png,1{b}")
    assert "in order from 0" in refusal(classes="a,b")


def test_an_id_that_fits_two_files_is_refused_until_one_is_ruled_out():
    write("path,label", "{n},{c}", "scans/{p}/{n}.png")
    write_picture("thumbnails/7.jpg")
    assert "line 9: '7' could be any of scans/1/7.png, thumbnails/7.jpg" in refusal()
    assert as_read(read(image_root="scans")) == as_read(read(exclude="thumbnails")) == KINDS


def test_paths_from_above_the_file_find_their_own_images_and_no_namesake():
    write("path,label", "Set-v1/train/p{n}/view.png,{c}", "set/train/p{n}/view.png", "set/a.csv")
    write_picture("set/valid/p3/view.png")
    split = read("set/a.csv")
    assert len(set(split.clients["c00"]["train"].cache.digests)) == 24
    Path("set/train/p3/view.png").unlink()
    assert "1 of the 24" in refusal("set/a.csv")


def test_ids_are_found_by_one_walk_and_one_index(monkeypatch):
    from fl_sim.data.sources import image_paths as locating

    write("path,label", "{n},{c}", "deep/{p}/{n}.png")
    calls, key = [], locating.name_key
    monkeypatch.setattr(locating, "name_key", lambda name: calls.append(name) or key(name))
    assert as_read(read()) == KINDS
    assert len(calls) == 2 * len(NUMBERS)


@pytest.mark.parametrize(
    "name", ["patient_id", "subj_id", "MRN", "lesion-ID", "anon_patient_key", "NHS Number"]
)
def test_an_unused_column_that_looks_like_a_patient_is_pointed_out(name):
    write(f"path,label,Patient Age,{name}", "{n}.png,{c},5{b},{p}")
    (warning,) = read().warnings
    assert as_read(read(**suggested(warning)), "group")["7.png"] == ("b", "1")
    assert not read(**suggested(warning)).warnings and not read(columns="group=").warnings


@pytest.mark.parametrize(
    ("row", "columns", "cause"),
    [
        (
            "{n},1,{b}",
            "label=x,y",
            "line 3: one-hot columns need a single 1, and this row has x, y",
        ),
        (
            "{n},0,{b}",
            "label=x..y",
            "line 2: one-hot columns need a single 1, and this row has none",
        ),
        ("{n},0.5,{b}", "label=x,y", "'0.5', which is not 1, 0, -1 or blank"),
        ("{n},a|b,0", "label=x", "joins several"),
        ("{n},\"['{c}', 'z']\",0", "label=x", "joins several"),
        ("{n},#N/A,0", "label=x", "a spreadsheet has lost"),
        ("{n},{c},1.23E+11", "label=x,group=y", "a spreadsheet has lost"),
        ("{n},{c},", "label=x,group=y", "the column 'y' is empty"),
        ("{n},{c},0", "label=z", "It has: 'path', 'x', 'y'"),
        ("{n},{c},0", "lable=x", "Did you mean 'label'"),
        ("{n},{c},0", "x", "should look like"),
    ],
)
def test_an_ambiguous_label_file_is_refused_with_its_cause(row, columns, cause):
    write("path,x,y", row)
    assert cause in refusal(columns=columns)


def test_one_of_chexperts_findings_can_be_the_label():
    write("path,Edema", "")
    marks = ["1.0", "0.0", "-1.0", ""]
    Path("labels.csv").write_text(
        "Path,Edema\n" + "".join(f"{n},{marks[n % 4]}\n" for n in NUMBERS)
    )
    split = read(columns={"label": "edema"})
    assert as_read(split) == {str(n): str(int(n % 4 == 0)) for n in NUMBERS}
    assert "6 uncertain cells" in split.warnings[0]


@pytest.mark.parametrize("labels", [("a", "b", "a+b"), ("a", "b", "a b"), ("a;c", "b", "a;b")])
def test_labels_that_may_join_several_are_pointed_out(labels):
    write("", "")
    Path("labels.csv").write_text(
        "path,label\n" + "".join(f"{n},{labels[n % 3]}\n" for n in NUMBERS)
    )
    assert "`--task multi-label`" in read().warnings[0]


def test_an_id_that_lost_its_zeros_in_some_rows_is_one_patient():
    write("path,label,group,split", "{n},{c},00{p},train")
    with Path("labels.csv").open("a") as file:
        file.write("\nlast,a,1.0,test")
    write_picture("last.png")
    assert "'001' has images in both train and test" in refusal()


def test_ids_that_are_found_among_masks_are_pointed_out():
    write("path,label", "{n}.png,{c}", "masks/{n}.png")
    assert "24 of the files were found in a folder that is named for masks" in read().warnings[0]


def test_an_image_may_have_a_row_for_each_box_or_finding():
    write("patientId,x,Target", "{n},1,{c}\n{n},2,{c}")
    assert as_read(read(**suggested(refusal()))) == KINDS
    write("path,label", "{n},{c}\n{n},z")
    split = read(**suggested(refusal()))
    assert (as_read(split), split.warnings) == ({n: f"{c}|z" for n, c in KINDS.items()}, [])


def test_a_workbooks_blank_findings_are_warned_of():
    write("", "")
    file = save_workbook([["path", "label"], *([n, [None, "a|b"][n % 2]] for n in NUMBERS)])
    assert "blank cells count as absent labels" in read(file, task="multi-label").warnings[0]


def test_a_workbook_gives_what_its_csv_does():
    write("path,label,group", "{n},{b},{p}")
    rows = [["Export"], [], [None, "Path", "label ", "group"]]
    rows += [[None, n, float(n % 2), str(n // 4) if n % 3 else n // 4] for n in NUMBERS]
    assert as_read(read(save_workbook([["notes"]], rows)), "group") == as_read(read(), "group")
    assert "on several sheets" in refusal(save_workbook(rows, rows))
    Path("labels.xlsx").write_bytes(Path("labels.xlsx").read_bytes()[:900])
    assert "not a readable workbook" in refusal("labels.xlsx")


def rewritten(file, change):
    with (
        zipfile.ZipFile(file) as old,
        zipfile.ZipFile("new.xlsx", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if "sheet2" in name else old.read(name))
    return "new.xlsx"


def test_a_workbooks_limits_hold_whatever_it_declares(monkeypatch):
    write("", "")
    file = save_workbook([["path", "label"], *KINDS.items()])
    assert as_read(read(rewritten(file, lambda xml: xml.replace(b"A1:B25", b"A1:B3")))) == KINDS
    monkeypatch.setattr(limits, "TABLE_ROWS", 1000)
    far = rewritten(file, lambda xml: xml.replace(b'<row r="25"', b'<row r="2000000000"'))
    assert "more rows than the limit" in refusal(far)
    monkeypatch.setattr(limits, "TEXT_FILE_BYTES", 2**20)
    assert "decompresses to 2 MiB" in refusal(rewritten(file, lambda xml: xml + b" " * 2**21))


PUBLISHED = {
    "HAM10000_metadata.csv": (
        "lesion_id,image_id,dx,dx_type,age,sex,localization,dataset",
        "HAM_{p},ISIC_{n:07},{c},histo,80.0,male,scalp,site{b}",
        "HAM10000_images_part_{b}/ISIC_{n:07}.jpg",
    ),
    "train_test_split": (
        "image,MEL,NV,BCC,AK,BKL,DF,VASC,SCC,UNK,target,center,fold,fold2",
        "ISIC_{n:07},{a}.0,{b}.0,0.0,0.0,0.0,0.0,0.0,0.0,0.0,{b},{p},train,train_0",
        "ISIC_2019_Training_Input/ISIC_{n:07}.jpg",
    ),
    "train.csv": ("id_code,diagnosis", "000c{n:08x},{b}", "train_images/000c{n:08x}.png"),
    "Data_Entry_2017.csv": (
        "Image Index,Finding Labels,Follow-up #,Patient ID,OriginalImage[Width,Height],",
        "{n:08}_000.png,Mass|{c},0,{n},2682,2749,",
        "images_00{p}/images/{n:08}_000.png",
    ),
    "CheXpert-v1.0-small/train.csv": (
        "Path,Sex,No Finding,Enlarged Cardiomediastinum,Edema,Support Devices",
        "CheXpert-v1.0-small/train/patient{n:05}/study1/view1_frontal.jpg,F,,{a}.0,-1.0,{b}.0",
        "CheXpert-v1.0-small/train/patient{n:05}/study1/view1_frontal.jpg",
    ),
    "metadata.csv": (
        ",patient,node,x_coord,y_coord,tumor,slide,center,split",
        "{n},{n:03},4,{n},64,{b},0,{p},0",
        "patches/patient_{n:03}_node_4/patch_patient_{n:03}_node_4_x_{n}_y_64.png",
    ),
}


@pytest.mark.parametrize("file", PUBLISHED)
def test_the_manuals_command_reads_each_public_layout(file):
    write(*PUBLISHED[file], file)
    manual = (ROOT / "docs/label-files.md").read_text().replace("\\\n", "")
    (line,) = re.findall(rf"^fl-sim (data --data {re.escape(file)} .*)", manual, re.MULTILINE)
    status, output, errors = command(*shlex.split(line), "--min-samples", "2")
    assert status == 0, errors
    assert output.startswith("24 images") and "looks like" not in errors


def test_a_manifest_over_the_row_limit_is_refused():
    Path("long.csv").write_text("path,label\n" + "a,b\n" * (limits.TABLE_ROWS + 100))
    assert "long.csv has more rows than the limit" in command("data", "--data", "long.csv")[2]


def held(split):
    return {
        name: {side: one.fingerprint() for side, one in data.items()}
        for name, data in split.clients.items()
    }


@pytest.mark.parametrize(
    "spell",
    [str, lambda p: str(p).replace("/", "\\"), lambda p: f"D:\\scans\\{p}".replace("/", "\\")],
)
def test_a_manifest_with_clients_equals_the_folders_that_it_lists(spell):
    paths = sorted(write_domains(Path("data")).rglob("*.png"), reverse=True)
    Path("all.csv").write_text(
        "Client;Path;Label\n" + "".join(f"{p.parts[1]};{spell(p)};{p.parts[2]}\n" for p in paths)
    )
    assert held(split_of(data="all.csv")) == held(split_of(data="data", partition="domain"))


def test_a_patient_stays_on_one_side():
    paths = write_domains(Path("data")).rglob("*.png")
    Path("all.csv").write_text(
        "path,label,group\n" + "".join(f"{p},{p.parts[2]},{p.parts[1]}{p.stem}\n" for p in paths)
    )
    clients = split_of(data="all.csv", clients=3).clients.values()
    train, test = (
        {data[s].cache.columns["group"][i] for data in clients for i in data[s].indices}
        for s in ("train", "test")
    )
    assert len(train) + len(test) == len(train | test) == 32


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,class\na,b", "no header row with the columns path, label"),
        ("path,label\n0.png,\n", "line 2: the column 'label' is empty"),
        ('path,label\n0.png,"a\nb"', "holds a control character"),
        ("path,label\n0.png,a,b\n", "line 2: more cells"),
        ("path,label\n0.png,a\n./0.png,b", "line 3: ./0.png is also on line 2"),
        ("path,label\nnone.png,a\ngone.png,b", "gone.png: No such file"),
        ("path,label,split\n0.png,a,tset", "'tset' is not train, val or test"),
        (
            "path,label,split,group\n0.png,a,train,p\n1.png,b,test,p",
            "'p' has images in both train and test",
        ),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_its_cause(text, cause):
    (manifest := write_domains(Path("data"), ["a"]) / "a/bar/all.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        split_of(data=manifest)
