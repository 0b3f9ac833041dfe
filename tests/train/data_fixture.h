#pragma once

#include <string>
#include <vector>

#include "formats/repository.h"
#include "support/support.h"
#include "text/tiny_tokenizers.h"
#include "train/data/dataset.h"

namespace kbit::train {

using test::error_of;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using text::Strings;

/// A byte-level model that stops at <|end|>, which is its pad token too.
class DataTest : public testing::Test {
 public:
  static constexpr std::string_view kTurns =
      "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
      "{% if add_generation_prompt %}<|user|>assistant\n{% endif %}";

  void SetUp() override {
    write_file(folder / "tokenizer_config.json",
               R"({"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<|end|>"})");
    use_tokenizer(text::byte_level_file(), "<|end|>");
    use_template(kTurns);
    options.files = {folder / "rows.jsonl"};
    options.max_length = 2048;
    options.threads = 2;
  }

  void use_tokenizer(const text::TinyFile& file, std::string_view end) {
    model.tokenizer = file.build();
    model.end_ids = {id(end)};
    model.chat.reset();
  }
  void use_template(std::string_view source) {
    write_file(folder / "chat_template.jinja", source);
    model.chat = text::ChatFormat::load(Repository::open(folder.path()), model.tokenizer, {});
  }
  TokenId id(std::string_view token) const { return model.tokenizer->id_of(token).value(); }

  /// Line breaks within a row only keep the test readable.
  static std::string as_lines(const Strings& rows) {
    std::string lines;
    for (std::string row : rows) {
      std::erase(row, '\n');
      lines += row + "\n";
    }
    return lines;
  }
  /// Prepares `data`, and gives its examples with the trained tokens in ⟦⟧.
  Strings prepare(const Strings& rows) {
    write_file(options.files[0], as_lines(rows));
    data = prepare_data(options, model);
    return shown(data.train);
  }
  Strings shown(const Dataset& dataset) const {
    Strings previews;
    for (const Example& example : dataset.examples) {
      EXPECT_EQ(example.trained.size(), example.ids.size());
      EXPECT_FALSE(example.trained[0]);
      previews.push_back(preview(example, *model.tokenizer));
    }
    return previews;
  }
  std::string refusal(const Strings& rows) {
    return error_of([&] { prepare(rows); });
  }
  /// A row in which the user and the assistant take turns.
  static std::string turns(const Strings& contents) {
    Json messages = Json::array();
    for (const std::string& content : contents) {
      messages.push_back(
          {{"role", messages.size() % 2 == 0 ? "user" : "assistant"}, {"content", content}});
    }
    return Json{{"messages", messages}}.dump();
  }
  /// The ids of an example before its first trained token.
  text::Ids prompt_of(size_t index) const {
    const Example& example = data.train.examples.at(index);
    text::Ids ids;
    while (!example.trained.at(ids.size())) ids.push_back(example.ids[ids.size()]);
    return ids;
  }

  test::TempFolder folder;
  ModelText model;
  DataOptions options;
  TrainingData data;
};

}  // namespace kbit::train
