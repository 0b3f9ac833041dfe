// tests/parity/test_gguf_container.py checks the values of blocks against the gguf package.
#include <cstring>
#include <string>
#include <vector>

#include "formats/gguf/blocks.h"
#include "formats/gguf/file_names.h"
#include "formats/gguf/reader.h"
#include "formats/gguf/writer.h"
#include "hub_fixture.h"

namespace kbit::test {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

/// Returns a GGUF file in which every byte of every tensor is `filler`.
std::string gguf_bytes(const gguf::Metadata& metadata, const std::vector<gguf::TensorInfo>& tensors,
                       std::byte filler = {}) {
  const TempFolder folder;
  gguf::Writer writer(folder / "file", metadata, tensors);
  for (const gguf::TensorInfo& tensor : tensors) writer.write(std::vector(tensor.bytes(), filler));
  writer.commit();
  return read_file(folder / "file");
}

/// Returns part `number`, from 1, of a file that has one tensor in each part.
std::string gguf_part(int number, int count) {
  gguf::Metadata metadata;
  metadata.add_size("split.no", number - 1);
  metadata.add_size("split.count", count);
  metadata.add_size("split.tensors.count", count);
  return gguf_bytes(metadata, {{std::to_string(number), gguf::Type::f32, {8}}});
}

class GgufReader : public testing::Test {
 protected:
  GgufReader() {
    gguf::Metadata metadata;
    metadata.add("size", std::uint32_t{7});
    metadata.add("words", std::vector<std::string>{"a", "", "bc"});
    metadata.add("flags", std::vector{true, false});
    sound = gguf_bytes(metadata,
                       {{"norm", gguf::Type::f16, {3}}, {"matrix", gguf::Type::q4_k, {2, 3, 256}}});
  }

  gguf::Reader read(const std::string& content) const {
    write_file(folder / "x.gguf", content);
    return gguf::Reader(folder / "x.gguf");
  }
  std::string failure(const std::string& content) const {
    return error_of([&] { read(content); });
  }
  /// Returns the error for a file that has `value` at `offset` bytes after the first `mark`.
  template <class Number>
  std::string failure_with(std::string_view mark, size_t offset, Number value) const {
    std::string content = sound;
    std::memcpy(&content[content.find(mark) + mark.size() + offset], &value, sizeof(value));
    return failure(content);
  }

  TempFolder folder;
  std::string sound;
};

TEST_F(GgufReader, ReadsKeysAndTensors) {
  for (const char version : {2, 3}) {
    sound[4] = version;
    const gguf::Reader file = read(sound);
    const gguf::Keys& keys = file.keys();
    EXPECT_EQ(keys.get<std::int64_t>("size"), 7);
    EXPECT_EQ(keys.get<float>("size"), 7);
    EXPECT_THAT(keys.get<std::vector<std::string_view>>("words"), ElementsAre("a", "", "bc"));
    EXPECT_THAT(keys.get<std::vector<std::int64_t>>("flags"), ElementsAre(1, 0));
    EXPECT_EQ(keys.length("words"), 3);
    EXPECT_EQ(keys.find<bool>("absent"), std::nullopt);
    EXPECT_THAT(error_of([&] { keys.get<bool>("absent"); }), HasSubstr("lacks the key absent"));
    EXPECT_THAT(error_of([&] { keys.get<float>("words"); }), HasSubstr("words is not a number"));
    EXPECT_THAT(file.find("matrix")->stored().shape, ElementsAre(2, 3, 144));
    EXPECT_EQ(file.find("norm")->stored().dtype, DType::float16);
    EXPECT_EQ(gguf::quantized_source(*file.find("matrix"))->rows(), 6);
  }
}

TEST_F(GgufReader, RefusesAFileThatIsCutAnywhere) {
  for (size_t size = 4; size < sound.size(); size += size < 260 ? 1 : 100)
    EXPECT_THAT(failure(sound.substr(0, size)), HasSubstr("cut short")) << size;
  EXPECT_THAT(failure(sound.substr(0, sound.size() - 1)), HasSubstr("in tensor 'matrix'"));
  EXPECT_THAT(failure(sound.substr(0, sound.find("bc"))), HasSubstr("the key 'words'"));
}

TEST_F(GgufReader, NamesOtherKindsOfFile) {
  EXPECT_THAT(failure(""), HasSubstr("is empty"));
  EXPECT_THAT(failure("version https://git-lfs.github.com/spec/v1"), HasSubstr("git lfs pull"));
  EXPECT_THAT(failure("tjgg...."), HasSubstr("GGML"));
  EXPECT_THAT(failure_with("GGUF", 0, 1), HasSubstr("version 1"));
  EXPECT_THAT(failure_with("GGUF", 0, 3 << 24), HasSubstr("big-endian"));
  EXPECT_THAT(failure_with("matrix", 28, 17), AllOf(HasSubstr("'matrix'"), HasSubstr("IQ2_XS")));
  EXPECT_THAT(failure_with("matrix", 28, 999), HasSubstr("type number 999"));
}

TEST_F(GgufReader, RefusesImpossibleSizes) {
  constexpr std::uint64_t kHuge = std::uint64_t{1} << 62;
  EXPECT_THAT(failure_with("GGUF", 4, kHuge), HasSubstr("tensors, and the limit"));
  EXPECT_THAT(failure_with("GGUF", 12, kHuge), HasSubstr("keys, and the limit"));
  EXPECT_THAT(failure_with("flags", 8, kHuge), HasSubstr("items, and the limit"));
  EXPECT_THAT(failure_with("size", 0, 13), HasSubstr("unknown type 13"));
  EXPECT_THAT(failure_with("matrix", 0, 5), HasSubstr("5 dimensions"));
  for (const std::uint64_t size : {std::uint64_t{0}, kHuge})
    EXPECT_THAT(failure_with("matrix", 12, size), HasSubstr("impossible dimension"));
  EXPECT_THAT(failure_with("matrix", 4, 128), HasSubstr("blocks of 256"));
  for (const std::uint64_t offset : {std::uint64_t{0}, std::uint64_t{33}, ~std::uint64_t{31}})
    EXPECT_THAT(failure_with("matrix", 32, offset), HasSubstr("has the offset"));
  gguf::Metadata unaligned;
  unaligned.add_size("general.alignment", 0);
  EXPECT_THAT(failure(gguf_bytes(unaligned, {})), HasSubstr("general.alignment"));
}

TEST_F(GgufReader, RefusesScalesThatAreNotFinite) {
  using enum gguf::Type;
  for (const gguf::Type type :
       {q4_0, q4_1, q5_0, q5_1, q8_0, q2_k, q3_k, q4_k, q5_k, q6_k, iq4_nl, iq4_xs, mxfp4, nvfp4}) {
    const gguf::Reader file = read(gguf_bytes({}, {{"bad", type, {1, 256}}}, std::byte{0xFF}));
    quant::QuantizedRows rows;
    EXPECT_THAT(error_of([&] { gguf::quantized_source(*file.find("bad"))->read({0, 1}, rows); }),
                AllOf(HasSubstr("'bad'"), HasSubstr("NaN")))
        << name_of(type);
  }
}

TEST(GgufNames, ATagChoosesOneModel) {
  const std::vector<std::string> models = gguf::models_among(std::vector<std::string>{
      "README.md", "M-BF16.gguf", "m.fp16.gguf", "M-F16.gguf", "mmproj-M-F16.gguf",
      "M.imatrix.gguf", "M-Q6_K.gguf", "M-Q6_K_L.gguf", "M-UD-Q6_K.gguf", "M-UD-Q2_K_XL.gguf",
      "M-IQ4_XS-imatrix.gguf", "Q8_0/M-00001-of-00002.gguf", "Q8_0/M-00002-of-00002.gguf",
      "m_q4_0-00001-of-00001.gguf", "m_q4_0.gguf", "A-Q5_0.gguf", "B-Q5_0.gguf"});
  for (const auto& [tag, file] : {std::pair("f16", "M-F16.gguf"),
                                  {"q6_k", "M-Q6_K.gguf"},
                                  {"ud-q6_k", "M-UD-Q6_K.gguf"},
                                  {"Q2_K_XL", "M-UD-Q2_K_XL.gguf"},
                                  {"IQ4_XS", "M-IQ4_XS-imatrix.gguf"},
                                  {"Q8_0", "Q8_0/M-00001-of-00002.gguf"},
                                  {"Q4_0", "m_q4_0.gguf"},
                                  {"b-q5_0.gguf", "B-Q5_0.gguf"}}) {
    EXPECT_EQ(gguf::choose_model(models, tag, "r"), file);
  }
  const auto failure = [&](const char* tag) {
    return error_of([&] { gguf::choose_model(models, tag, "r"); });
  };
  EXPECT_THAT(failure("Q5_0"), HasSubstr("from A-Q5_0.gguf, B-Q5_0.gguf"));
  EXPECT_THAT(failure("Q2_K"), AllOf(HasSubstr("no GGUF model for"), HasSubstr("UD-Q2_K_XL")));
  EXPECT_THAT(failure(""), AllOf(HasSubstr("several"), testing::Not(HasSubstr("mmproj"))));
}

class GgufRepository : public HubTest {
 protected:
  static constexpr const char* kFirst = "Q8_0/m-Q8_0-00001-of-00002.gguf";
  static constexpr const char* kSecond = "Q8_0/m-Q8_0-00002-of-00002.gguf";

  GgufRepository() {
    fs::create_directories(local / "Q8_0");
    write_file(local / kFirst, gguf_part(1, 2));
    write_file(local / kSecond, gguf_part(2, 2));
    write_file(local / "config.json", "{}");
  }

  const fs::path local = home / "local";
};

TEST_F(GgufRepository, OpensASplitFileByAnyName) {
  for (const std::string& name :
       {local.string(), local.string() + ":q8_0", (local / kSecond).string()}) {
    const Repository model = Repository::open(name);
    EXPECT_EQ(model.gguf().tensors().size(), 2);
    EXPECT_EQ(model.absolute_name(), fs::canonical(local / kFirst));
    EXPECT_THAT(model.local_paths(), ElementsAre(local / kFirst, local / kSecond));
    EXPECT_FALSE(model.has("config.json"));
  }
  write_file(local / "model.safetensors", "");
  EXPECT_FALSE(Repository::open(local).is_gguf());
  EXPECT_TRUE(Repository::open(local.string() + ":Q8_0").is_gguf());
  write_file(local / "sha256-0123", gguf_part(1, 1));
  EXPECT_EQ(Repository::open(local / "sha256-0123").gguf().tensors().size(), 1);
}

TEST_F(GgufRepository, ExplainsMissingPartsAndOtherFiles) {
  const auto failure = [](const fs::path& name) {
    return error_of([&] { Repository::open(name).gguf(); });
  };
  write_file(local / kSecond, gguf_part(2, 3));
  EXPECT_THAT(failure(local / kFirst), HasSubstr("is part 2 of 3"));
  fs::rename(local / kSecond, local / "renamed.gguf");
  EXPECT_THAT(failure(local / kFirst), HasSubstr("lacks m-Q8_0-00002-of-00002.gguf"));
  EXPECT_THAT(failure(local / "renamed.gguf"), HasSubstr("-00002-of-00003.gguf"));
  EXPECT_THAT(failure(local / "renaned.gguf"),
              AllOf(HasSubstr("there is no file"), HasSubstr("renamed.gguf")));
  for (const std::string type : {"mmproj", "imatrix"}) {
    gguf::Metadata metadata;
    metadata.add("general.type", type);
    write_file(local / "x.gguf", gguf_bytes(metadata, {}));
    EXPECT_THAT(failure(local / "x.gguf"), HasSubstr(type + "), not a language model"));
  }
  EXPECT_EQ(take_request_count(), 0);
}

}  // namespace
}  // namespace kbit::test
