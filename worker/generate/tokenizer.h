// The model file's tokenizer, run by the `tokenizers` library in a Python child (tokenizer.py).
//
// The child loads while the caller goes on, and any problem with it shows at the first call. It
// ends with this object, or with the thread that made it, however that ends.
#pragma once

#include <sys/types.h>

#include <string>

#include "worker/base/fd.h"
#include "worker/generate/batcher.h"
#include "worker/generate/prompts.h"

namespace pplaunch {

struct ChatFormat {
  std::string chat_template;
  Record special_tokens = Record::object();
};

class Tokenizer {
 public:
  explicit Tokenizer(const std::string& model);
  Tokenizer(const Tokenizer&) = delete;
  Tokenizer& operator=(const Tokenizer&) = delete;
  ~Tokenizer();

  Tokens encode(const Prompt& prompt);
  Tokens encode(const Prompt& prompt, const ChatFormat& format);

  // What `tokens` add to the text of those `before` them. Leaves out special tokens.
  std::string decode(const Tokens& before, const Tokens& tokens);

 private:
  Record ask(const Record& request);
  [[noreturn]] void fail(int code);

  std::string python_;
  std::string why_no_python_;
  Fd socket_;
  pid_t child_ = -1;
  bool has_answered_ = false;
};

}  // namespace pplaunch
