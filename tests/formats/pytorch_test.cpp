#include <random>

#include <fcntl.h>

#include "formats/pytorch/state_dict.h"
#include "formats/weight_files.h"
#include "pytorch_builder.h"
#include "support/support.h"

namespace kbit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;

class PytorchFile : public ::testing::Test {
 protected:
  static std::string archive(const std::string& pickle, const ZipOptions& options = {}) {
    return zip({{"any/data.pkl", pickle},
                {"any/byteorder", "little"},
                {"any/data/0", "AaBbCcDdEeFfGgHhIiJjKkLl"}},
               options);
  }
  static std::string with_tensor(const pickled::Tensor& tensor, const std::string& name = "w") {
    return archive(pickled::state_dict({{name, pickled::tensor(tensor)}}));
  }
  static std::string data_of(const StoredTensor& tensor) {
    return {reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size()};
  }

  std::vector<StoredTensor> read(const std::string& content) const {
    // Not write_file, whose flush would take most of these tests' time.
    fs::remove(path);
    Descriptor::open(path, O_WRONLY | O_CREAT).write_all(std::as_bytes(std::span(content)), "file");
    return pytorch::read_state_dict(path);
  }
  void expect_refusal(const std::string& content, const std::string& fault) const {
    EXPECT_THAT(error_of([&] { read(content); }),
                AllOf(HasSubstr(path.string()), HasSubstr(fault)));
  }

  TempFolder folder;
  const fs::path path = folder / "pytorch_model.bin";
  const std::string sample = pickled::state_dict({
      {"whole", pickled::tensor({}) + "q\7"},
      {"tied", pickled::parameter("h\7")},
      {"row", pickled::tensor({.offset = 4, .shape = {1, 4}, .strides = {99, 1}})},
      {"transposed", pickled::tensor({.shape = {4, 3}, .strides = {1, 4}})},
  });
};

TEST_F(PytorchFile, SharedStoragesAreViewsInEveryKindOfArchive) {
  for (const ZipOptions& options :
       {ZipOptions{}, {.zip64 = true}, {.comment = "PK\5\6 is how the last record begins"}}) {
    const std::vector<StoredTensor> tensors = read(archive(sample, options));
    ASSERT_EQ(tensors.size(), 4);
    EXPECT_EQ(tensors[0].name, "whole");
    EXPECT_EQ(tensors[0].dtype, DType::bfloat16);
    EXPECT_THAT(tensors[0].shape, ElementsAre(3, 4));
    EXPECT_EQ(data_of(tensors[0]), "AaBbCcDdEeFfGgHhIiJjKkLl");
    EXPECT_EQ(tensors[0].file->bytes().size(), fs::file_size(path));
    EXPECT_EQ(tensors[1].bytes.data(), tensors[0].bytes.data());
    EXPECT_EQ(tensors[2].bytes.data(), tensors[0].bytes.data() + 8);
    EXPECT_EQ(data_of(tensors[2]), "EeFfGgHh");
  }
}

TEST_F(PytorchFile, AnyViewComesOutRowMajorAndSurvivesRelease) {
  const std::vector<std::pair<pickled::Tensor, std::string>> cases = {
      {{.shape = {4, 3}, .strides = {1, 4}}, "AaEeIiBbFfJjCcGgKkDdHhLl"},
      {{.offset = 2, .shape = {3, 2}}, "CcDdGgHhKkLl"},
      {{.shape = {2, 1, 2, 2}, .strides = {1, INT64_MAX, 6, 2}}, "AaCcGgIiBbDdHhJj"},
      {{.offset = 1, .shape = {2, 2}, .strides = {0, 1}}, "BbCcBbCc"},
      {{.shape = {2}, .strides = {2}, .type = "FloatStorage", .elements = 6}, "AaBbEeFf"},
      {{.offset = 11, .shape = {}, .strides = {}}, "Ll"},
      {{.offset = 12, .shape = {0, 4}}, ""},
  };
  for (const auto& [view, expected] : cases) {
    const StoredTensor tensor = read(with_tensor(view)).at(0);
    tensor.file->release(tensor.bytes);
    tensor.file->populate(tensor.bytes);
    EXPECT_EQ(tensor.shape, view.shape);
    EXPECT_EQ(data_of(tensor), expected);
  }
}

TEST_F(PytorchFile, AStringBecomesItsBytes) {
  const auto tensors = read(archive(pickled::state_dict({{"format", pickled::text("row")}})));
  EXPECT_EQ(tensors.at(0).dtype, DType::uint8);
  EXPECT_THAT(tensors[0].shape, ElementsAre(3));
  EXPECT_EQ(data_of(tensors[0]), "row");
}

TEST_F(PytorchFile, ChecksEveryExtent) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  const std::vector<std::pair<pickled::Tensor, std::string>> cases = {
      {{.offset = 1}, "beyond the 12 elements"},
      {{.offset = INT64_MAX}, "beyond"},
      {{.offset = 12, .shape = {}, .strides = {}}, "beyond"},
      {{.shape = {5, 4}, .strides = {kHuge, 1}}, "beyond"},
      {{.elements = 11}, "beyond"},
      {{.elements = 13}, "which has 24 bytes"},
      {{.type = "DoubleStorage", .elements = kHuge}, "which has 24 bytes"},
      {{.offset = -1}, "invalid offset"},
      {{.shape = {-kHuge, 4}}, "invalid shape"},
      {{.strides = {4, -1}}, "invalid strides"},
      {{.strides = {1}}, "invalid strides"},
      {{.shape = {kHuge, kHuge}, .strides = {0, 0}}, "impossible shape"},
      {{.shape = {1 << 20, 1 << 20}, .strides = {0, 0}}, "far larger than the file"},
      {{.key = "1"}, "data/1, which is missing"},
      {{.metadata = "}" + pickled::text("neg") + "\x88s"}, "negated"},
  };
  for (const auto& [tensor, fault] : cases) expect_refusal(with_tensor(tensor), fault);
}

TEST_F(PytorchFile, RefusesAnyPickleButADictionaryOfTensors) {
  const std::string tensor = pickled::tensor({});
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"cargparse\nNamespace\n)R.", "argparse.Namespace"},
      {pickled::text("numpy") + pickled::text("dtype") + "\x93.", "numpy.dtype"},
      {"(iargparse\nNamespace\n.", "opcode 0x69"},
      {pickled::state_dict({{"epoch", "K\1"}}), "'epoch' is not a tensor"},
      {pickled::state_dict({{"w", tensor}, {"w", tensor}}), "'w' appears twice"},
      {pickled::state_dict({{"w", tensor + "}b"}}), "sets the state"},
      {"}q\1" + pickled::text("self") + "h\1s.", "'self' is not a tensor"},
      {tensor + ".", "no dictionary"},
      {"N" + std::string(200'000, '\x85') + ".", "no dictionary"},
      {std::string(4'000'001, '('), "more than 4000000 instructions"},
      {"h\1.", "has not made"},
      {"}(Nu.", "no value"},
      {"N(\x85.", "a value is missing"},
      {"X\xff\xff\xff\xff", "needs 4294967295 more bytes"},
  };
  for (const auto& [pickle, fault] : cases) expect_refusal(archive(pickle), fault);
}

TEST_F(PytorchFile, SaysWhatIsWrongWithTheContainer) {
  expect_refusal("\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", "legacy format");
  expect_refusal("<html>", "not a PyTorch file");
  expect_refusal(archive(sample, {.method = 8}), "'any/data.pkl' is compressed");
  expect_refusal(zip({{"any/other", ""}}), "without data.pkl");
  expect_refusal(zip({{"a/data.pkl", sample}, {"a/data.pkl", sample}}), "two entries");
  expect_refusal(zip({{"a/data.pkl", sample}, {"a/byteorder", "big"}}), "byte order is 'big'");
}

TEST_F(PytorchFile, EveryTruncationIsAnError) {
  const std::string whole = archive(sample, {.zip64 = true});
  for (size_t size = 0; size < whole.size(); ++size) {
    expect_refusal(whole.substr(0, size), size < 2 ? "not a PyTorch file" : "cut short");
  }
  for (size_t size = 0; size < sample.size(); ++size) {
    expect_refusal(archive(sample.substr(0, size)), "pickle");
  }
}

TEST_F(PytorchFile, CorruptionGivesAnErrorOrTensorsThatFit) {
  constexpr int kTrials = 4000;
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    std::string content = archive(sample, {.zip64 = trial % 2 == 0});
    for (int change = 0; change <= trial % 3; ++change) {
      // Bytes from the file itself are mostly valid opcodes.
      const size_t byte = trial % 5 < 2 ? random() : content[random() % content.size()];
      content[random() % content.size()] = static_cast<char>(byte);
    }
    try {
      for (const StoredTensor& tensor : read(content)) {
        size_t bytes = size_of(tensor.dtype);
        for (const std::int64_t extent : tensor.shape) bytes *= extent;
        ASSERT_EQ(tensor.bytes.size(), bytes);
        const std::span<const std::byte> owner = tensor.file->bytes();
        ASSERT_TRUE(bytes == 0 ||
                    (tensor.bytes.begin() >= owner.begin() && tensor.bytes.end() <= owner.end()));
      }
    } catch (const Error& failure) {
      ++refused;
      EXPECT_THAT(failure.cause(), HasSubstr(path.string()));
    }
  }
  EXPECT_GT(refused, kTrials / 2);
  EXPECT_LT(refused, kTrials);
}

TEST_F(PytorchFile, IsFoundAfterSafetensorsAndBeforeItsIndex) {
  const auto load = [&] { return read_weights(Repository::open(folder.path())); };
  write_file(folder / "pytorch_model.bin.index.json", R"({"weight_map":{"a":"1","b":"2"}})");
  write_file(folder / "1", with_tensor({}, "a"));
  write_file(folder / "2", with_tensor({}, "c"));
  EXPECT_THAT(error_of(load), HasSubstr("lacks tensor 'b', which pytorch_model.bin.index.json"));
  write_file(folder / "2", with_tensor({}, "b"));
  EXPECT_THAT(load(), ElementsAre(Key("a"), Key("b")));

  write_file(path, with_tensor({}, "single"));
  EXPECT_THAT(load(), ElementsAre(Key("single")));

  SafetensorsWriter(folder / "3", {{"safe", DType::uint8, {0}}}).commit();
  write_file(folder / "model.safetensors.index.json", R"({"weight_map":{"safe":"3"}})");
  EXPECT_THAT(load(), ElementsAre(Key("safe")));
}

}  // namespace
}  // namespace kbit::test
