"""One named test for each undocumented name of PyTorch, timm and Flower that the package uses."""

import ast
import inspect
import re

import openpyxl
import pytest
import torch
from flwr.app import Message, RecordDict
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.superlink.grid.http_grid import HttpGrid
from samples import ROOT, TINY_VIT
from timm.models import VisionTransformer

from fl_sim.models.factory import create_network
from fl_sim.models.speedups import onednn
from fl_sim.models.speedups.class_token import use_class_token
from fl_sim.protocol.messages import detached_message


def test_no_other_private_name_is_used():
    source = "\n".join(path.read_text() for path in (ROOT / "fl_sim").rglob("*.py"))
    used = set(re.findall(r"\.(_[A-Za-z]\w*)", source))
    imported = re.findall(r"^ *from (?:torch|timm|flwr)\S* import .*\b(_\w+)", source, re.M)
    trees = [ast.parse(path.read_text()) for path in (ROOT / "fl_sim").rglob("*.py")]
    defined = {
        getattr(node, "name", None) or getattr(node, "attr", None) or getattr(node, "id", None)
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) or isinstance(getattr(node, "ctx", None), ast.Store)
    }
    assert {*used, *imported} - defined == {
        "_pos_embed",
        "_linear_pointwise",
        "_replace",  # a named tuple's, which is documented
        "_exit",
        "_worksheet_path",
    }
    inner = r"flwr\.(supercore|common|proto|supernode)|__dict__"
    files = [path for path in (ROOT / "fl_sim").rglob("*.py") if re.search(inner, path.read_text())]
    # test_engines.py and test_deployment.py run them.
    assert sorted(file.name for file in files) == ["flower_programs.py", "flower_runtime.py"]


def test_openpyxl_still_says_where_a_streamed_sheet_is():
    openpyxl.Workbook().save("book.xlsx")
    sheet = openpyxl.load_workbook("book.xlsx", read_only=True).active
    assert sheet._worksheet_path == "xl/worksheets/sheet1.xml"


def test_flowers_grid_still_takes_its_backoff_from_a_default():
    assert "initial_backoff" in inspect.signature(pull_objects).parameters
    assert "backoff" not in inspect.getsource(HttpGrid.pull_messages)


def test_without_timms_private_pos_embed_a_vit_keeps_its_plain_forward(monkeypatch):
    assert hasattr(VisionTransformer, "_pos_embed"), "timm dropped it, so a speed-up is lost"
    monkeypatch.delattr(VisionTransformer, "_pos_embed")
    use_class_token(vit := create_network("vit_mini", TINY_VIT, 3, 8))
    assert type(vit) is VisionTransformer


@pytest.mark.parametrize("error", [AttributeError, RuntimeError])
def test_without_pytorchs_private_onednn_product_layers_take_the_plain_one(monkeypatch, error):
    def gone(*_):
        raise error

    monkeypatch.setattr(onednn, "_product", gone)
    monkeypatch.setattr(onednn, "onednn_is_faster", onednn.onednn_is_faster.__wrapped__)
    x, weight = torch.randn(2, 200, 200)
    assert torch.equal(onednn.linear(x, weight, None), torch.nn.functional.linear(x, weight))


def test_atens_bilinear_upsampling_is_still_what_interpolate_does():
    images = torch.rand(2, 3, 5, 7)
    expected = torch.nn.functional.interpolate(images, (16, 16), mode="bilinear")
    assert torch.equal(torch.ops.aten.upsample_bilinear2d(images, [16, 16], False), expected)


def test_flower_still_makes_a_message_from_metadata_and_replies_to_it():
    reply = Message(RecordDict(), reply_to=detached_message(RecordDict(), 7, "train", 60, "own id"))
    assert (reply.metadata.src_node_id, reply.metadata.reply_to_message_id) == (7, "own id")
