#!/bin/sh
# Two windows by two seeds. Each run gets a folder under runs/windows, named by what varies, and
# the closing table shows validation figures only.
trl-trading train -m transforms.window.size=4,16 seed=0,1 frames=20000 out=runs/windows
