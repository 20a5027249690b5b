"""TVM and its node types, which only this package may import."""

from foldry.targets.tir.tvm_import import import_tvm

tvm = import_tvm()
tirx = tvm.tirx
