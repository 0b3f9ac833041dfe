// Binds kbit/functional.h, for any array that supports DLPack or the buffer protocol.
#include "kbit/functional.h"

#include "base/error.h"
#include "python/work.h"

namespace kbit::python {
namespace {

namespace fn = functional;

template <class... Traits>
using Dense = nb::ndarray<nb::c_contig, nb::device::cpu, Traits...>;

template <class T>
std::span<T> span_of(const Dense<T>& array) {
  return {array.data(), array.size()};
}

std::string_view type_of(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return type.code == static_cast<std::uint8_t>(code) && type.bits == bits;
  };
  if (is(Code::Float, 32)) return "float32";
  if (is(Code::Float, 16)) return "float16";
  if (is(Code::Bfloat, 16)) return "bfloat16";
  return is(Code::Float, 64) ? "float64" : "another type";
}

fn::Input input_of(const Dense<nb::ro>& x) {
  return {{static_cast<const std::byte*>(x.data()), x.nbytes()}, type_of(x.dtype())};
}

fn::Output output_of(const Dense<>& x) {
  return {{static_cast<std::byte*>(x.data()), x.nbytes()}, type_of(x.dtype())};
}

/// The array of codes may have any dtype; its bytes are what counts.
fn::ConstBlocks blocks_of(const Dense<nb::ro>& codes, const Dense<const float>& scales, int size) {
  return {{static_cast<const std::uint8_t*>(codes.data()), codes.nbytes()}, span_of(scales), size};
}

template <class Job>
void compute(const Job& job) {
  Work().run([&] {
    job();
    return true;
  });
}

/// Returns the array's dtype, its shape, and whether it is contiguous in row-major order.
nb::tuple describe_array(const nb::ndarray<nb::ro>& x) {
  if (x.device_type() != nb::device::cpu::value)
    throw error("the array is not in the CPU's memory").cure("move it there first");
  std::vector<size_t> shape(x.ndim());
  bool is_dense = true;
  for (size_t axis = x.ndim(), step = 1; axis-- > 0; step *= shape[axis]) {
    shape[axis] = x.shape(axis);
    is_dense = is_dense && (shape[axis] == 1 || std::cmp_equal(x.stride(axis), step));
  }
  return nb::make_tuple(type_of(x.dtype()), shape, is_dense || x.size() == 0);
}

}  // namespace

void bind_functional(nb::module_& module) {
  using Values = const Dense<nb::ro>&;
  using Scales = const Dense<const float>&;
  using NewCodes = const Dense<std::uint8_t>&;
  using NewFloats = const Dense<float>&;
  module.def("describe", describe_array);
  module.def("code_book", [](std::string_view name) {
    const std::span<const float> values = fn::code_book(name);
    return std::vector(values.begin(), values.end());
  });
  module.def("quantize_4bit", [](Values x, std::string_view type, NewCodes codes, NewFloats scales,
                                 int size) {
    compute([&] { fn::quantize_4bit(input_of(x), type, {span_of(codes), span_of(scales), size}); });
  });
  module.def("dequantize_4bit", [](Values codes, Scales scales, int size, std::string_view type,
                                   const Dense<>& x) {
    compute([&] { fn::dequantize_4bit(blocks_of(codes, scales, size), type, output_of(x)); });
  });
  module.def("matmul_4bit", [](Values x, Values codes, Scales scales, int size,
                               std::string_view type, std::int64_t rows, std::int64_t cols,
                               NewFloats y) {
    compute([&] {
      fn::matmul_4bit(input_of(x), blocks_of(codes, scales, size), type, rows, cols, span_of(y));
    });
  });
  module.def("quantize_blockwise", [](Values x, Scales book, NewCodes codes, NewFloats scales,
                                      int size) {
    compute([&] {
      fn::quantize_blockwise(input_of(x), span_of(book), {span_of(codes), span_of(scales), size});
    });
  });
  module.def("dequantize_blockwise", [](Values codes, Scales scales, int size, Scales book,
                                        const Dense<>& x) {
    compute([&] {
      fn::dequantize_blockwise(blocks_of(codes, scales, size), span_of(book), output_of(x));
    });
  });
  module.def("quantize_int8", [](Values x, float threshold, const Dense<std::int8_t>& codes,
                                 NewFloats scales, NewCodes outliers) {
    compute([&] {
      fn::quantize_int8(input_of(x), threshold, span_of(codes), span_of(scales), span_of(outliers));
    });
  });
}

}  // namespace kbit::python
