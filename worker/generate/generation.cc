#include "worker/generate/generation.h"

#include <iostream>
#include <random>

#include <ATen/Context.h>

#include "worker/base/error.h"
#include "worker/generate/decoder_stage.h"
#include "worker/generate/layout.h"
#include "worker/generate/transcript.h"
#include "worker/run/executor.h"
#include "worker/run/phases.h"
#include "worker/run/progress.h"

namespace pplaunch {
namespace {

// Rank 0's two ends of the pipeline.
struct Ends {
  std::optional<Tokenizer> tokenizer;
  std::optional<Batcher> batcher;
  std::optional<Transcript> transcript;
  std::optional<Feed> feed;
  std::optional<Progress> progress;
  int64_t context = 0;
};

class Generation final : public Work {
 public:
  // `ends` is null on every rank but the first.
  Generation(const Model& model, const Decoder& decoder, const Bounds& bounds, size_t index,
             Ends* ends)
      : stage_(model, decoder, bounds, index), ends_(ends) {}

  Stack feed(int64_t /*turn*/) override { return stage_.values_of(*ends_->feed); }

  Stack forward(int64_t /*turn*/, Stack values, const BetweenSteps& between_steps) override {
    return stage_.run(std::move(values), between_steps);
  }

  void collect(int64_t /*turn*/, Stack results) override {
    for (const Chosen& chosen : ends_->batcher->collect(results.at(0).toIntVector())) {
      ends_->transcript->add(chosen);
    }
    if (ends_->progress) ends_->progress->show(ends_->transcript->ended());
  }

 private:
  DecoderStage stage_;
  Ends* ends_;
};

std::vector<Prompt> read_prompts(const GenerationOptions& options) {
  const PromptKind kind = options.token_ids ? PromptKind::kTokenIds
                          : options.chat    ? PromptKind::kChat
                                            : PromptKind::kText;
  return options.prompts_file ? prompts_from_file(*options.prompts_file, kind)
                              : prompts_from_options(options.prompts, kind);
}

// Every prompt is checked before any runs.
std::vector<Tokens> tokenize(const std::vector<Prompt>& prompts, const Options& options,
                             const Model& model, const Decoder& decoder,
                             std::optional<Tokenizer>& tokenizer) {
  if (tokenizer && !model.extra("tokenizer.json")) {
    throw InputError(options.model, " holds no tokenizer. Pass --token-ids, or export the model ",
                     "from a folder that has one.");
  }
  if (options.generation.chat && !decoder.chat) {
    throw InputError(options.model, " has no chat template, so the model was not made for chat. ",
                     "Leave out --chat.");
  }
  std::vector<Tokens> all;
  for (const Prompt& prompt : prompts) {
    all.push_back(!tokenizer                ? prompt.record.at("prompt").get<Tokens>()
                  : options.generation.chat ? tokenizer->encode(prompt, *decoder.chat)
                                            : tokenizer->encode(prompt));
    decoder.check(all.back(), prompt.place);
  }
  return all;
}

// A text is spelled as it reads after its prompt, but a chat's reply stands alone.
Transcript::Decode decoding(Tokenizer& tokenizer, const std::vector<Tokens>& prompts,
                            bool is_chat) {
  // Enough to hold a whole character that takes a token for each byte.
  constexpr int64_t kTailTokens = 8;
  std::vector<Tokens> tails;
  tails.reserve(prompts.size());
  for (const Tokens& prompt : prompts) {
    const int64_t count = is_chat ? 0 : std::min(std::ssize(prompt), kTailTokens);
    tails.emplace_back(prompt.end() - count, prompt.end());
  }
  return [&tokenizer, tails = std::move(tails)](size_t prompt, const Tokens& tokens) {
    return tokenizer.decode(tails.at(prompt), tokens);
  };
}

Rules rules_of(const Options& options, const Decoder& decoder) {
  const GenerationOptions& asked = options.generation;
  const Sampling sampling{asked.temperature.value_or(asked.top_p ? 1 : 0), asked.top_p.value_or(1)};
  const int64_t seed = options.seed.value_or(std::random_device()());
  if (sampling.temperature > 0 && !options.seed) {
    print_notes({cat("sampling with --seed ", seed)});
  } else if (sampling.temperature == 0 && (options.seed || asked.top_p)) {
    print_notes({cat(options.seed ? "--seed" : "--top-p", " has no effect, since the likeliest ",
                     "token is taken. To sample, pass a --temperature above 0")});
  }
  return {asked.max_new_tokens, decoder.context, decoder.ends,
          decoder.padding,      sampling,        static_cast<uint64_t>(seed)};
}

// Checks everything that can be checked, plans, and fills `ends`. Empty for --plan.
std::optional<Generation> prepare(Rank& rank, Ends& ends) {
  const Options& options = rank.options;
  // First, so that Python starts while the model loads.
  if (!options.generation.token_ids) ends.tokenizer.emplace(options.model);
  std::vector<Prompt> prompts = read_prompts(options.generation);
  const Gpus gpus = rank.device.gather(rank.ring());
  const Model model = load_model(options.model, rank.device.torch());
  const Decoder decoder = Decoder::read(model.graph, model.manifest, options.model);
  std::vector<Tokens> tokens = tokenize(prompts, options, model, decoder, ends.tokenizer);
  const Layout layout = lay_out(options, model, decoder, tokens, rank.stages(), gpus);
  if (options.plan_only) return std::nullopt;

  Transcript::Decode decode;
  if (ends.tokenizer) decode = decoding(*ends.tokenizer, tokens, options.generation.chat);
  ends.transcript.emplace(std::move(prompts), decode, std::cout, options.output);
  print_notes(model.notes);
  ends.batcher.emplace(std::move(tokens), layout.lanes, rules_of(options, decoder));
  ends.context = decoder.context;
  send_plan(rank, model, {layout.bounds, gpus});
  return Generation(model, decoder, layout.bounds, 0, &ends);
}

void print_summary(const Rank& rank, const Ends& ends, double seconds) {
  const Transcript& transcript = *ends.transcript;
  if (const int64_t count = transcript.stopped_by_context(); count > 0) {
    print_notes({cat(counted(count, "text"), " stopped short of --max-new-tokens, at the end of ",
                     "the model's context of ", ends.context, " tokens")});
  }
  std::cerr << cat("pplaunch: ", counted(transcript.tokens(), "token"), " for ",
                   counted(transcript.prompts(), "prompt"), " on ",
                   counted(rank.job.world_size, "stage"), " in ", format_number(seconds), " s, ",
                   format_number(static_cast<double>(transcript.tokens()) / seconds), " tokens/s",
                   rank.options.output ? cat("; wrote ", *rank.options.output) : "", '\n');
}

void lead(Rank& rank) {
  Ends ends;
  std::optional<Generation> work = prepare(rank, ends);
  if (!work) return end_run(rank);
  await_stages(rank);

  // A line of progress would run into text on the same terminal.
  const int64_t prompts = ends.transcript->prompts();
  if (rank.options.output && prompts > 1) ends.progress.emplace(prompts, "prompts");
  const auto start = std::chrono::steady_clock::now();
  Executor executor(rank, *work);
  for (int64_t fed = 0, collected = 0;;) {
    while ((ends.feed = ends.batcher->next())) executor.perform({Action::Kind::kForward, fed++});
    if (collected == fed) break;
    executor.perform({Action::Kind::kCollect, collected++});
  }
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;
  ends.progress.reset();
  ends.transcript->finish();
  end_run(rank);
  print_summary(rank, ends, spent.count());
}

void follow(Rank& rank) {
  Generation work = [&] {
    const auto [model, plan] = receive_plan(rank);
    const Decoder decoder = Decoder::read(model.graph, model.manifest, rank.options.model);
    return Generation(model, decoder, plan.bounds, rank.index(), nullptr);
  }();
  await_stages(rank);
  pass_end(rank, Executor(rank, work).follow());
}

}  // namespace

void generate(Rank& rank) {
  // cuDNN's attention builds a plan for each new length, which is each token. It has also corrupted
  // batched text: https://github.com/pytorch/pytorch/issues/193893
  at::globalContext().setSDPUseCuDNN(false);
  rank.leads() ? lead(rank) : follow(rank);
}

}  // namespace pplaunch
