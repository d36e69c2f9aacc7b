"""`voxkern run`: an unedited program, with its convolutional models accelerated.

command.py                 replaces this process with the program's
startup/sitecustomize.py   in each of its Pythons: waits for `import torch`, and reports at exit
hooks.py                   then sees models being built, and graphs going to Inductor
compiling.py               applies our backend's rules to those
adoption.py                decides, as a model is called, whether to accelerate it
"""
