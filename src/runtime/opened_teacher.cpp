#include "runtime/opened_teacher.h"

#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "model/digest.h"
#include "runtime/model_state.h"
#include "runtime/vocabulary.h"
#include "text/tokenizer/formats/tokenizer_files.h"

namespace kbit::train {
namespace {

/// The usual errors do not say which of the two models they are about.
template <class Work>
auto about_teacher(const Work& work) {
  try {
    return work();
  } catch (const Error& failure) {
    throw error("the teacher cannot be opened: {}", failure.cause()).cure("{}", failure.cure());
  }
}

OpenedModel open_teacher(const TeacherSource& source) {
  LoadOptions options;
  options.revision = source.revision;
  options.quant = source.quant;
  options.compute_dtype = source.compute_dtype;
  options.load_format = source.load_format;
  // This device is never used, so it is the cheapest to open.
  options.device = "cpu";
  options.threads = 1;
  return about_teacher([&] {
    OpenedModel opened(source.model, options, QuantPolicy(options), DefaultQuant::none);
    opened.require_language_model("be a teacher");
    // Planning finds what is wrong with the options, before any weights are downloaded.
    opened.plan();
    return opened;
  });
}

}  // namespace

OpenedTeacher::OpenedTeacher(TeacherSource source)
    : source_(std::move(source)), opened_(open_teacher(source_)) {}

TeacherSource OpenedTeacher::pinned_source() const {
  TeacherSource pinned = source_;
  const Repository& named = opened_.adapter ? *opened_.adapter : opened_.repository;
  pinned.revision = named.commit().value_or(pinned.revision);
  return pinned;
}

void OpenedTeacher::check_vocabulary(const OpenedModel& student) const {
  const auto refusal = [&](std::string_view difference) {
    return error("the teacher {} has another vocabulary than {}: {}", opened_.name, student.name,
                 difference)
        .cure("give --teacher-model-name-or-path a model with the same tokenizer");
  };
  const int rows = opened_.architecture.spec.vocab_size;
  const int wanted_rows = student.architecture.spec.vocab_size;
  const auto other_size = [&] {
    return refusal(fmt::format("it has {} tokens, not {}", rows, wanted_rows));
  };
  if (rows < wanted_rows) throw other_size();
  if (!text::has_tokenizer(opened_.repository)) {
    if (rows != wanted_rows) throw other_size();
    return log::warning("the teacher {} has no tokenizer, so only its vocabulary's size is checked",
                        opened_.name);
  }
  const auto own = about_teacher([&] { return tokenizer_of(opened_.repository); });
  const auto wanted = tokenizer_of(student.repository);
  // The larger models of a family may pad their LM heads with more rows, which are left out.
  if (rows != wanted_rows && own->size() > wanted_rows) throw other_size();
  if (const auto difference = first_token_difference(*own, *wanted, ComparedTokens::ordinary))
    throw refusal(*difference);
  if (const auto difference = first_token_difference(*own, *wanted, ComparedTokens::all)) {
    log::warning("the teacher {} has other special tokens than {}: {}", opened_.name, student.name,
                 *difference);
  }
}

void OpenedTeacher::read_headers() {
  about_teacher([&] {
    opened_.read_headers();
    for (const std::string& warning : opened_.plan().warnings)
      log::warning("{}: {}", opened_.name, warning);
  });
}

std::string OpenedTeacher::digest() const {
  const LoadPlan plan = opened_.plan();
  std::string text =
      fmt::format("{} {} {:016x}", plan.family->model_type, plan.quant_name(), model_digest(plan));
  if (const std::optional<AdapterPlan>& adapter = opened_.adapter_plan) {
    const std::string identity = adapter->digest() + adapter->config.to_json().dump();
    text += fmt::format(" with {:016x}", mixed_with(0, std::as_bytes(std::span(identity))));
  }
  return text;
}

std::shared_ptr<Teacher> OpenedTeacher::load(Backend& backend) const {
  const LoadPlan plan = opened_.plan();
  std::unique_ptr<Decoder> decoder = opened_.load_decoder(plan, backend);
  std::shared_ptr<const Adapter> adapter;
  if (opened_.adapter_plan)
    adapter = load_frozen_adapter(*opened_.adapter_plan, plan, backend, *decoder)->modules;
  return std::make_shared<Teacher>(std::move(decoder), std::move(adapter), plan.compute);
}

}  // namespace kbit::train
