"""Take part while your program does other work: python embed_site_background.py KIT IMAGES"""

import sys

import fl_sim

kit, images = sys.argv[1:]

with fl_sim.Site(kit, images) as site:  # leaving the block stops the site
    while True:
        try:
            model = site.wait(timeout=5)
            break
        except TimeoutError:
            print("still training; other work goes here")
print("got a model for", ", ".join(model.classes))
