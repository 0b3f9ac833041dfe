"""GGUF files, as the gguf package reads and writes them."""

import struct

import gguf


class File:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.keys = {key: field.contents() for key, field in reader.fields.items()}
        self.types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        self.values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
        self.modelfile = path.with_suffix(".Modelfile").read_text()


def add_no_merges(writer):
    """Adds the byte tokenizer's empty list of merges, which the gguf package would leave out."""
    pack, kinds = writer._pack_val, gguf.GGUFValueType
    empty = struct.pack("<IIQ", kinds.ARRAY, kinds.STRING, 0)
    writer._pack_val = lambda value, *a, **k: empty if value == [] else pack(value, *a, **k)
    writer.add_key_value("tokenizer.ggml.merges", [], kinds.ARRAY)


def rewrite(source, target, change=None, keys=None, **extra):
    """Copies a GGUF file with the gguf package.

    `change(name, values)` gets each tensor dequantized, and gives its new type, or None to drop it.
    `keys` sets metadata, in which None removes a key. `extra` holds further float32 tensors.
    """
    reader, keys = gguf.GGUFReader(source), keys or {}
    architecture = keys.get(
        "general.architecture", reader.fields["general.architecture"].contents()
    )
    writer = gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        is_kept = key not in keys and not key.startswith(("GGUF.", "general.architecture"))
        if field.contents() == []:
            add_no_merges(writer)
        elif is_kept:
            writer.add_key_value(key, field.contents(), *field.types)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        kind = change(tensor.name, values) if change else gguf.GGMLQuantizationType.F32
        if kind is not None and tensor.name not in extra:
            writer.add_tensor(tensor.name, gguf.quantize(values, kind), raw_dtype=kind)
    for name, values in extra.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def stored_tensors(path):
    """The type and the bytes of each tensor."""
    return {t.name: (t.tensor_type, t.data.tobytes()) for t in gguf.GGUFReader(path).tensors}


def metadata(path):
    fields = gguf.GGUFReader(path).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
