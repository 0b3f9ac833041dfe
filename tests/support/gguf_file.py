"""What `kbit export` wrote, as the gguf package reads it."""

import gguf


class File:
    def __init__(self, path):
        reader = gguf.GGUFReader(path)
        self.keys = {key: field.contents() for key, field in reader.fields.items()}
        self.types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
        self.values = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
        self.modelfile = path.with_suffix(".Modelfile").read_text()
