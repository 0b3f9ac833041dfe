#include "formats/safetensors.h"

#include <stdexcept>

#include <fcntl.h>

#include "formats/weight_files.h"
#include "support/support.h"

namespace kbit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Key;

std::string with_length(const std::string& header, const std::string& data) {
  std::string length;
  for (int byte = 0; byte < 8; ++byte) length += static_cast<char>(header.size() >> (8 * byte));
  return length + header + data;
}

std::string text_of(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// What the safetensors library saves for s = 7, e = zeros(0, 3) and m = [[1, -2], [0.5, 3]].
const std::string kReferenceData("\x07\0\0\0\0\0\0\0\x80\x3f\0\xc0\0\x3f\x40\x40", 16);
const std::string kReference = with_length(
    R"({"__metadata__":{"format":"pt"},"s":{"dtype":"I64","shape":[],"data_offsets":[0,8]},)"
    R"("e":{"dtype":"F32","shape":[0,3],"data_offsets":[8,8]},)"
    R"("m":{"dtype":"BF16","shape":[2,2],"data_offsets":[8,16]}}    )",
    kReferenceData);

class Safetensors : public ::testing::Test {
 protected:
  std::vector<StoredTensor> read(const std::string& content) const {
    // Not write_file, whose flush would take most of these tests' time.
    fs::remove(path);
    Descriptor::open(path, O_WRONLY | O_CREAT).write_all(std::as_bytes(std::span(content)), "file");
    return read_safetensors(path);
  }

  TempFolder folder;
  const fs::path path = folder / "model.safetensors";
};

TEST_F(Safetensors, ReadsWhatTheLibraryWrites) {
  const std::vector<StoredTensor> tensors = read(kReference);
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors[0].name, "s");
  EXPECT_EQ(tensors[0].dtype, DType::int64);
  EXPECT_THAT(tensors[0].shape, ElementsAre());
  EXPECT_THAT(tensors[1].shape, ElementsAre(0, 3));
  EXPECT_TRUE(tensors[1].bytes.empty());
  std::vector<float> values(4);
  convert(tensors[2].bytes.data(), tensors[2].dtype, values.data(), DType::float32, 4);
  EXPECT_THAT(values, ElementsAre(1, -2, 0.5, 3));
}

TEST_F(Safetensors, AcceptsWhatTheFormatLeavesOpen) {
  EXPECT_TRUE(read(with_length("{}", "")).empty());
  const auto tensors = read(with_length(
      R"({"__metadata__":null,"a":{"extra":{"shape":[-1]},"data_offsets":[0,2],"shape":[2],)"
      R"("dtype":"U8"}})",
      "xy"));
  ASSERT_EQ(tensors.size(), 1);
  EXPECT_EQ(text_of(tensors[0].bytes), "xy");
}

TEST_F(Safetensors, ReportsTruncationAtEveryLength) {
  for (size_t size = 0; size < kReference.size(); ++size) {
    EXPECT_THAT(
        error_of([&] { read(kReference.substr(0, size)); }),
        AllOf(HasSubstr(fmt::format("{} is cut short: it has {} bytes", path.string(), size)),
              HasSubstr(size >= 208 ? "should have 224" : "should have at least"),
              HasSubstr("download it again")));
  }
}

TEST_F(Safetensors, RecognizesOtherContent) {
  EXPECT_THAT(error_of([&] { read("version https://git-lfs.github.com/spec/v1\nsize 9\n"); }),
              HasSubstr("Git LFS pointer"));
  EXPECT_THAT(error_of([&] { read("<html>Not found</html>"); }), HasSubstr("not a safetensors"));
  EXPECT_THAT(error_of([&] { read(kReference + "x"); }), HasSubstr("accounts for only 224"));
}

TEST_F(Safetensors, RefusesInvalidHeaders) {
  const auto entry = [](const char* name, const char* shape, const char* offsets) {
    return fmt::format(R"("{}":{{"dtype":"U8","shape":{},"data_offsets":{}}})", name, shape,
                       offsets);
  };
  const std::string first = entry("a", "[2]", "[0,2]") + ",";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {first + entry("a", "[2]", "[2,4]"), "'a' appears twice"},
      {first + entry("b", "[1]", "[3,4]"), "a gap"},
      {first + entry("b", "[3]", "[1,4]"), "an overlap"},
      {entry("a", "[3]", "[0,4]"), "takes 3 bytes"},
      {entry("a", "[4]", "[4,0]"), "from 4 to 0"},
      {entry("a", "[4294967296,4294967296]", "[0,0]"), "impossible shape"},
      {entry("a", "[0,4294967296,4294967296]", "[0,0]"), "impossible shape"},
      {entry("a", "[-4]", "[0,4]"), "invalid shape"},
      {entry("a", "[4.0]", "[0,4]"), "invalid shape"},
      {entry("a", "[[4]]", "[0,4]"), "invalid shape"},
      {entry("a", "4", "[0,4]"), "invalid shape"},
      {entry("a", "[4],\"shape\":[4]", "[0,4]"), "invalid shape"},
      {entry("a", "[4]", "[0,18446744073709551615]"), "invalid data_offsets"},
      {entry("a", "[4]", "[0,4,4]"), "two data_offsets"},
      {entry("\xff", "[4]", "[0,4]"), "not valid JSON"},
      {R"("a":{"dtype":"F4","shape":[8],"data_offsets":[0,4]})", "type 'F4'"},
      {R"("a":{"shape":[4],"data_offsets":[0,4]})", "needs a dtype"},
      {R"("a":[])", "not an object"},
      {R"("__metadata__":{"steps":1})", "'steps' is not a string"},
      {R"("a":{"x":)" + std::string(1000, '['), "nested too deeply"},
  };
  for (const auto& [inside, fault] : cases) {
    const std::string content = with_length("{" + inside + "}", "data");
    EXPECT_THAT(error_of([&] { read(content); }),
                AllOf(HasSubstr(path.string()), HasSubstr(fault)));
  }
}

TEST_F(Safetensors, AnyChangedByteGivesAnErrorOrTensorsThatFitTheFile) {
  for (size_t place = 0; place < kReference.size(); ++place) {
    for (const char byte : std::string_view("\0\"9-[]{},", 9)) {
      std::string content = kReference;
      content[place] = byte;
      try {
        std::string data;
        for (const StoredTensor& tensor : read(content)) data += text_of(tensor.bytes);
        EXPECT_EQ(data, content.substr(208));
      } catch (const Error& failure) {
        EXPECT_THAT(failure.cause(), HasSubstr(path.string()));
      }
    }
  }
}

TEST_F(Safetensors, WritesInPiecesAndAppearsOnCommit) {
  SafetensorsWriter writer(path, {{"s", DType::int64, {}}, {"m", DType::bfloat16, {2, 2}}},
                           {{"format", "pt"}});
  const auto data = std::as_bytes(std::span(kReferenceData));
  writer.write(data.first(11));
  writer.write(data.subspan(11));
  EXPECT_FALSE(fs::exists(path));
  writer.commit();
  EXPECT_EQ(read_file(path),
            with_length(R"({"__metadata__":{"format":"pt"},)"
                        R"("m":{"data_offsets":[8,16],"dtype":"BF16","shape":[2,2]},)"
                        R"("s":{"data_offsets":[0,8],"dtype":"I64","shape":[]}}   )",
                        kReferenceData));
}

TEST_F(Safetensors, AMisusedWriterLeavesNothing) {
  const TensorHeader one{"a", DType::uint8, {1}};
  EXPECT_THAT(error_of([&] { SafetensorsWriter(path, {one, one}); }), HasSubstr("name is taken"));
  EXPECT_THROW(SafetensorsWriter(path, {one}).commit(), std::logic_error);
  EXPECT_THROW(SafetensorsWriter(path, {one}).write(std::vector<std::byte>(2)), std::logic_error);
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

class WeightFiles : public ::testing::Test {
 protected:
  void write_shard(const std::string& file, const std::vector<std::string>& names) const {
    std::vector<TensorHeader> headers;
    headers.reserve(names.size());
    for (const std::string& name : names) headers.push_back({name, DType::uint8, {1}});
    SafetensorsWriter writer(folder / file, headers);
    for (const std::string& name : names) writer.write(std::as_bytes(std::span(name)));
    writer.commit();
  }
  void write_index(const std::string& weight_map) const {
    write_file(folder / "model.safetensors.index.json", R"({"weight_map":)" + weight_map + "}");
  }
  std::map<std::string, StoredTensor> load() const {
    return read_weights(Repository::open(folder.path()));
  }
  std::string failure() const {
    return error_of([&] { load(); });
  }

  TempFolder folder;
};

TEST_F(WeightFiles, ReadsOnlyTheShardsThatTheIndexNames) {
  write_shard("one.safetensors", {"a", "c"});
  write_shard("two.safetensors", {"b"});
  write_shard("consolidated.safetensors", {"z"});
  write_index(R"({"a":"one.safetensors","b":"two.safetensors","c":"one.safetensors"})");
  const auto tensors = load();
  EXPECT_THAT(tensors, ElementsAre(Key("a"), Key("b"), Key("c")));
  for (const auto& [name, tensor] : tensors) EXPECT_EQ(text_of(tensor.bytes), name);

  write_shard("model.safetensors", {"x"});
  EXPECT_THAT(load(), ElementsAre(Key("x")));
}

TEST_F(WeightFiles, ChecksTheIndexAgainstTheShards) {
  write_shard("one", {"a"});
  write_index(R"({"a":"one","b":"two"})");
  EXPECT_THAT(failure(), HasSubstr((folder / "two").string() + " does not exist"));
  write_shard("two", {"c"});
  EXPECT_THAT(failure(), HasSubstr("two lacks tensor 'b'"));
  write_shard("two", {"a", "b"});
  EXPECT_THAT(failure(), HasSubstr("'a' is in both"));

  write_shard("two", {"b", "c"});
  ::testing::internal::CaptureStderr();
  EXPECT_EQ(load().size(), 3);
  EXPECT_THAT(::testing::internal::GetCapturedStderr(), HasSubstr("such as 'c'"));
  fs::resize_file(folder / "two", 20);
  EXPECT_THAT(failure(), HasSubstr("two is cut short"));
}

TEST_F(WeightFiles, RefusesABadIndex) {
  for (const char* shard :
       {R"("../x")", R"("/x")", R"("a/../../x")", R"("x\u0000")", R"("")", "7"}) {
    write_index(fmt::format(R"({{"a":{}}})", shard));
    EXPECT_THAT(failure(), HasSubstr("no file in the model's folder"));
  }
  for (const char* weight_map : {"{}", "[1]", "null"}) {
    write_index(weight_map);
    EXPECT_THAT(failure(), HasSubstr("lists no tensors"));
  }
  write_index("{");
  EXPECT_THAT(failure(), HasSubstr("not valid JSON"));
}

TEST_F(WeightFiles, NamesTheFileThatIsMissing) {
  EXPECT_THAT(failure(), HasSubstr("model.safetensors does not exist"));
}

}  // namespace
}  // namespace kbit::test
