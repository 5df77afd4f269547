"""What the fork server of a release of SGLang imports besides."""

import gc
import os

from kernelproof.judge.worker import interpreter
from support.sglang_layers import import_layers

os.environ["CUDA_VISIBLE_DEVICES"] = ""
interpreter.enable()
import_layers()
gc.freeze()
