"""Write a MedMNIST file's training and validation splits as one, to choose settings by folds."""

import argparse

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="an .npz file with official splits")
    parser.add_argument("out", help="the .npz file to write")
    arguments = parser.parse_args()
    source = np.load(arguments.source)
    images = np.concatenate([source["train_images"], source["val_images"]])
    labels = np.concatenate([source["train_labels"], source["val_labels"]])
    np.savez_compressed(arguments.out, images=images, labels=labels)


if __name__ == "__main__":
    main()
