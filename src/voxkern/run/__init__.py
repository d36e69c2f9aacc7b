"""`voxkern run`: an unedited program, with its convolutional models accelerated.

command.py                 replaces this process with the program's
startup/sitecustomize.py   in each of its Pythons: waits for `import torch`, and reports at exit
hooks.py                   then sees models being built, and changes `torch.compile`'s default
adoption.py                decides, as a model is called, whether to accelerate it
"""
