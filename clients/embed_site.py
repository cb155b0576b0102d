"""Join a federation from your own program: python embed_site.py KIT IMAGES"""

import sys

import torch
from torchvision.datasets import ImageFolder

import fl_sim

kit, images = sys.argv[1:]
folder = ImageFolder(images)
dataset = list(folder)  # any Dataset of (PIL or uint8 image, label) pairs, here one in memory

site = fl_sim.Site(
    kit,
    dataset,
    classes=folder.classes,
    on_progress=lambda sent: print(sent["kind"], sent["round"]),
)
model = site.run()  # returns when the server's run has finished
model.save("personalized")

with torch.no_grad():
    logits = model(model.preprocess(dataset[0][0])[None])
print("the first image is a", model.classes[logits.argmax()])
