#include "text/tokenizer/detokenizer.h"
#include "train/data/dataset.h"

namespace kbit::train {

std::string preview(const Example& example, const text::Tokenizer& tokenizer, std::string_view open,
                    std::string_view close) {
  text::Detokenizer detokenizer(tokenizer.detokenizer_rules());
  std::string shown;
  bool inside = false;
  for (size_t i = 0; i < example.ids.size(); ++i) {
    if (const bool trained = example.trained[i]; trained != inside) {
      shown += trained ? open : close;
      inside = trained;
    }
    shown += detokenizer.push(tokenizer.spelling(example.ids[i]));
  }
  shown += detokenizer.finish();
  if (inside) shown += close;
  return shown;
}

}  // namespace kbit::train
