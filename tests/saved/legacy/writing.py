"""Writes old programs op by op, as any version of Paddle may have, and runs them on Paddle."""

import struct
from dataclasses import dataclass, field

import numpy as np
from paddle.base import core
from paddle.base.proto import framework_pb2 as pb

TYPES = {
    "bool": pb.VarType.BOOL,
    "int8": pb.VarType.INT8,
    "uint8": pb.VarType.UINT8,
    "int32": pb.VarType.INT32,
    "int64": pb.VarType.INT64,
    "float16": pb.VarType.FP16,
    "float32": pb.VarType.FP32,
    "float64": pb.VarType.FP64,
    "complex64": pb.VarType.COMPLEX64,
}
_SINGLE = {bool: (pb.BOOLEAN, "b"), int: (pb.INT, "i"), float: (pb.FLOAT, "f")}
_SINGLE[str] = pb.STRING, "s"
_LISTS = {bool: (pb.BOOLEANS, "bools"), int: (pb.INTS, "ints"), float: (pb.FLOATS, "floats")}


@dataclass
class Typed:
    """An attribute of another type than Python's suggests, such as `Typed("LONG", l=3)`."""

    def __init__(self, kind, **fields):
        self.fields = {"type": getattr(pb, kind), **fields}

    fields: dict = field(init=False)


def attribute(name, value):
    if isinstance(value, Typed):
        return pb.OpDesc.Attr(name=name, **value.fields)
    is_list = isinstance(value, list)
    kind, key = _LISTS[type(value[0]) if value else int] if is_list else _SINGLE[type(value)]
    return pb.OpDesc.Attr(name=name, type=kind, **{key: value})


def stored(array, lod=()):
    """A tensor in the format of Paddle's files."""
    head = pb.VarType.TensorDesc(data_type=TYPES[array.dtype.name], dims=array.shape)
    levels = b"".join(struct.pack(f"<{len(x) + 1}Q", 8 * len(x), *x) for x in lod)
    start = struct.pack("<IQ", 0, len(lod)) + levels + struct.pack("<Ii", 0, head.ByteSize())
    return start + head.SerializeToString() + array.tobytes()


class OldProgram:
    """Variables are names. What an op writes is declared with a made-up shape, as none binds."""

    def __init__(self):
        self.desc, self.feeds, self.weights, self.outputs = pb.ProgramDesc(), {}, {}, []
        self.block, self.count = self.desc.blocks.add(idx=0, parent_idx=-1), 0
        for name, kind in (("feed", pb.VarType.FEED_MINIBATCH), ("fetch", pb.VarType.FETCH_LIST)):
            self.block.vars.add(name=name, persistable=True).type.type = kind

    def variable(self, dtype="float32", shape=(-1,), name=None, kind=pb.VarType.DENSE_TENSOR):
        self.count += 1
        variable = self.block.vars.add(name=name or f"v{self.count}")
        variable.type.type = kind
        is_array = kind == pb.VarType.DENSE_TENSOR_ARRAY
        if is_array or kind == pb.VarType.DENSE_TENSOR:
            tensor = (variable.type.tensor_array if is_array else variable.type.dense_tensor).tensor
            tensor.data_type = TYPES[dtype]
            tensor.dims.extend(shape)
        return variable.name

    def input(self, array, shape=None):
        name = self.variable(array.dtype.name, array.shape if shape is None else shape)
        self.op("feed", {"X": "feed"}, {"Out": name}, col=len(self.feeds))
        self.feeds[name] = array
        return name

    def weight(self, array, name=None, shape=None):
        name = self.variable(array.dtype.name, array.shape if shape is None else shape, name)
        self.block.vars[-1].persistable, self.weights[name] = True, array
        return name

    def op(self, kind, reads, writes=None, /, **attributes):
        """Gives the first variable that it writes. By default that is a new one, as `Out`."""
        writes = {"Out": self.variable()} if writes is None else writes
        op = self.block.ops.add(type=kind)
        for slots, names in ((op.inputs, reads), (op.outputs, writes)):
            for slot, name in names.items():
                slots.add(parameter=slot, arguments=name if isinstance(name, list) else [name])
        op.attrs.extend(attribute(*pair) for pair in attributes.items())
        return next(iter(writes.values()), None)

    def nested(self, build):
        """Calls `build` in a new block, and gives the attribute that names it."""
        outer = self.block
        self.block = self.desc.blocks.add(idx=len(self.desc.blocks), parent_idx=outer.idx)
        build()
        inner, self.block = self.block, outer
        return Typed("BLOCK", block_idx=inner.idx)

    def fetch(self, *names):
        for name in names:
            self.op("fetch", {"X": name}, {"Out": "fetch"}, col=len(self.outputs))
            self.outputs.append(name)
        return self

    def save(self, folder):
        files = folder / "m.pdmodel", folder / "m.pdiparams"
        files[0].write_bytes(self.desc.SerializeToString())
        files[1].write_bytes(b"".join(stored(x) for _, x in sorted(self.weights.items())))
        return files


def config_of(*paths, passes=True):
    config = core.AnalysisConfig(*map(str, paths))
    config.disable_onednn()
    config.disable_glog_info()
    config.switch_ir_optim(passes)
    return config


def answers(predictor, feeds):
    """Each output's data and LoD."""
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(np.array(array, order="C"))
    predictor.run()
    handles = map(predictor.get_output_handle, predictor.get_output_names())
    return [(handle.copy_to_cpu(), handle.lod()) for handle in handles]
