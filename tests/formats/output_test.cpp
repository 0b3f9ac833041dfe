#include "formats/output.h"

#include <algorithm>
#include <stdexcept>

#include "formats/checkpoint_writer.h"
#include "formats/weight_files.h"
#include "support/support.h"

namespace kbit::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<std::string> listing(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    names.push_back(entry.path().lexically_relative(folder).string());
  }
  std::ranges::sort(names);
  return names;
}

class Checkpoint : public ::testing::Test {
 protected:
  static void add(CheckpointWriter& writer, const std::string& name, const std::string& data,
                  DType dtype = DType::uint8) {
    writer.begin({name, dtype, {static_cast<std::int64_t>(data.size() / size_of(dtype))}});
    const auto bytes = std::as_bytes(std::span(data));
    writer.write(bytes.first(bytes.size() / 2));
    writer.write(bytes.subspan(bytes.size() / 2));
  }
  /// "NAME=DATA in FILE" for each tensor.
  std::vector<std::string> contents() const {
    std::vector<std::string> lines;
    for (const auto& [name, tensor] : read_weights(Repository::open(folder.path()))) {
      const std::string data(reinterpret_cast<const char*>(tensor.bytes.data()),
                             tensor.bytes.size());
      lines.push_back(
          fmt::format("{}={} in {}", name, data, fs::path(tensor.path.string()).stem().string()));
    }
    return lines;
  }

  TempFolder folder;
};

TEST_F(Checkpoint, WhatFitsOneShardHasNoIndex) {
  CheckpointWriter writer(folder.path(), 7, 1000);
  add(writer, "odd", "abc");
  add(writer, "wide", "defg", DType::float32);
  EXPECT_FALSE(fs::exists(folder / "model.safetensors"));
  EXPECT_EQ(writer.commit(), 7);
  EXPECT_THAT(listing(folder.path()), ElementsAre("model.safetensors"));
  EXPECT_THAT(contents(), ElementsAre("odd=abc in model", "wide=defg in model"));
  EXPECT_THAT(read_file(folder / "model.safetensors"),
              HasSubstr(R"({"__metadata__":{"format":"pt"},)"));
}

TEST_F(Checkpoint, ShardsEndBetweenTensorsAndGroups) {
  CheckpointWriter writer(folder.path(), 4, 1000);
  add(writer, "a", "too large");
  add(writer, "b", "12");
  add(writer, "c", "");
  writer.keep_together(3);
  add(writer, "d", "3");
  add(writer, "e", "45");
  add(writer, "f", "67");
  writer.keep_together(100);
  EXPECT_EQ(writer.commit(), 16);
  EXPECT_THAT(contents(),
              ElementsAre("a=too large in model-00001-of-00004", "b=12 in model-00002-of-00004",
                          "c= in model-00002-of-00004", "d=3 in model-00003-of-00004",
                          "e=45 in model-00003-of-00004", "f=67 in model-00004-of-00004"));
  EXPECT_EQ(listing(folder.path()).size(), 5);
  EXPECT_THAT(read_file(folder / "model.safetensors.index.json"), HasSubstr(R"("total_size": 16)"));
}

TEST_F(Checkpoint, TheBoundHoldsAndAFullHeaderEndsTheShard) {
  const std::string name = std::string(50, '\1') + "\"\\";
  const TensorHeader widest{name, DType::float8_e4m3, {100000000000000000, 1, 1, 1, 1, 1, 1, 90}};
  EXPECT_LE(format_safetensors_header({{widest, INT64_MAX, INT64_MAX}}, {}).size(),
            CheckpointWriter::header_bytes_for(name));

  CheckpointWriter writer(folder.path(), 100, 2 * CheckpointWriter::header_bytes_for("a"));
  for (const char* each : {"a", "b", "c"}) add(writer, each, "x");
  writer.commit();
  EXPECT_THAT(contents(), ElementsAre("a=x in model-00001-of-00002", "b=x in model-00001-of-00002",
                                      "c=x in model-00002-of-00002"));
}

TEST_F(Checkpoint, AMisusedWriterLeavesNothing) {
  {
    CheckpointWriter writer(folder.path(), 1, 1000);
    EXPECT_THROW(writer.commit(), std::logic_error);
    add(writer, "a", "x");
    add(writer, "b", "y");
    EXPECT_THAT(error_of([&] { add(writer, "a", "z"); }), HasSubstr("name is taken"));
    writer.begin({"c", DType::uint8, {1}});
    EXPECT_THROW(writer.write(std::vector<std::byte>(2)), std::logic_error);
    EXPECT_THROW(writer.begin({"d", DType::uint8, {1}}), std::logic_error);
    EXPECT_THROW(writer.commit(), std::logic_error);
  }
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

class Output : public ::testing::Test {
 protected:
  void fill_target(const std::vector<std::string>& names) const {
    for (const std::string& name : names) {
      fs::create_directories((target / name).parent_path());
      write_file(target / name, "old");
    }
  }

  TempFolder parent;
  const fs::path target = parent / "out";
};

TEST_F(Output, AppearsOnlyOnCommit) {
  {
    const OutputFolder abandoned(target, false, {});
    write_file(abandoned.path() / "a", "");
  }
  EXPECT_TRUE(fs::is_empty(parent.path()));

  {
    OutputFolder output(target / "deep/", false, {});
    write_file(output.path() / "a", "");
    EXPECT_FALSE(fs::exists(target / "deep"));
    output.commit();
  }
  EXPECT_THAT(listing(target), ElementsAre("deep", "deep/a"));
}

TEST_F(Output, FillsAnEmptyFolderThroughALink) {
  fs::create_directory(target);
  fs::create_directory_symlink(target, parent / "link");
  {
    OutputFolder output(parent / "link", false, {});
    write_file(output.path() / "a", "");
    output.commit();
  }
  EXPECT_THAT(listing(parent.path()), ElementsAre("link", "out", "out/a"));
}

TEST_F(Output, RefusesWhatIsInTheWay) {
  const auto refusal = AllOf(HasSubstr("out exists and is not empty"), HasSubstr("--overwrite"));
  {
    OutputFolder overtaken(target, false, {});
    EXPECT_THAT(error_of([&] { OutputFolder(target, true, {}).commit(); }),
                HasSubstr("another run"));
    fill_target({"mine"});
    EXPECT_THAT(error_of([&] { overtaken.commit(); }), refusal);
  }
  EXPECT_THAT(error_of([&] { OutputFolder(target, false, {}).commit(); }), refusal);
  EXPECT_THAT(error_of([&] { OutputFolder(target / "mine", true, {}).commit(); }),
              HasSubstr("not a folder"));
  EXPECT_THAT(error_of([&] { OutputFolder(target / "mine/below", true, {}).commit(); }),
              HasSubstr("cannot create"));
  EXPECT_THAT(error_of([] { OutputFolder("", true, {}).commit(); }), HasSubstr("empty"));
  EXPECT_THAT(listing(target), ElementsAre("mine"));
}

TEST_F(Output, OverwritingRemovesOldWeightsAndNothingElse) {
  fill_target({"config.json", "model.safetensors", "model.safetensors.index.json",
               "model-00001-of-00009.safetensors", "pytorch_model.bin",
               "pytorch_model.bin.index.json", "pytorch_model-00001-of-00002.bin", "notes.txt",
               "logits.safetensors", "training_args.bin", "backup/model.safetensors"});
  OutputFolder output(target, true, {});
  write_file(output.path() / "config.json", "new");
  write_file(output.path() / "model-00001-of-00002.safetensors", "new");
  EXPECT_EQ(read_file(target / "config.json"), "old");
  output.commit();
  EXPECT_THAT(listing(target),
              ElementsAre("backup", "backup/model.safetensors", "config.json", "logits.safetensors",
                          "model-00001-of-00002.safetensors", "notes.txt", "training_args.bin"));
  EXPECT_EQ(read_file(target / "config.json"), "new");
  EXPECT_TRUE(fs::is_empty(output.path()));
}

TEST_F(Output, AFolderThatIsInTheWayIsKept) {
  fill_target({"model.safetensors", "config.json/mine"});
  OutputFolder output(target, true, {});
  write_file(output.path() / "config.json", "new");
  write_file(output.path() / "model.safetensors", "new");
  output.commit();
  EXPECT_THAT(listing(target), ElementsAre("config.json", "config.json.old", "config.json.old/mine",
                                           "model.safetensors"));
}

TEST_F(Output, AnUntrustedJournalCannotLeaveItsFolder) {
  fill_target({"kbit.incoming.tmp/new/config.json", "../victim"});
  write_file(target / "kbit.incoming.tmp/journal.json",
             R"({"from": "new", "replaced": ["../victim"], "written": []})");
  EXPECT_THAT(error_of([&] { finish_publishing(target); }), HasSubstr("is damaged"));
  EXPECT_TRUE(fs::exists(parent / "victim"));
}

}  // namespace
}  // namespace kbit::test
