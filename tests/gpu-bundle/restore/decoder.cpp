// A llama.cpp program that makes the calls on its standard input, and knows nothing of kvkeep.
//
//     decode SEQUENCE POSITION WANTS_OUTPUT TOKEN...
//     remove SEQUENCE POSITION   Removes the sequence from there on.
//     reload SEQUENCE            Saves it, removes it, and times loading it.
//     rest                       Waits until the process has gone idle.
//
// A line of output answers each: COMPUTED_TOKENS CUDA_GRAPH_LAUNCHES MILLISECONDS LOGIT...

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "counters.h"
#include "llama.h"

namespace {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::duration<double, std::milli>;

[[noreturn]] void fail(const std::string &problem) {
    std::cerr << "decoder: " << problem << "\n";
    std::exit(1);
}

// The arguments, each of which is NAME=VALUE.
class Settings {
  public:
    Settings(int argc, char **argv) {
        for (const std::string &argument : std::vector<std::string>(argv + 1, argv + argc)) {
            const size_t equals = argument.find('=');
            values[argument.substr(0, equals)] = argument.substr(equals + 1);
        }
    }

    const std::string &text(const std::string &name) const {
        if (!values.count(name)) fail("the argument " + name + "=VALUE is missing");
        return values.at(name);
    }

    int number(const std::string &name) const { return std::stoi(text(name)); }

    ggml_type type(const std::string &name) const {
        if (text(name) == "f16") return GGML_TYPE_F16;
        if (text(name) == "q8_0") return GGML_TYPE_Q8_0;
        fail(name + " is neither f16 nor q8_0");
    }

  private:
    std::map<std::string, std::string> values;
};

struct Batch {
    llama_seq_id sequence;
    llama_pos position;
    bool wants_output;  // For the last token.
    std::vector<llama_token> tokens;
};

struct Answer {
    Milliseconds time{};
    const float *logits = nullptr;
};

Batch parse(std::istream &words) {
    Batch batch{};
    words >> batch.sequence >> batch.position >> batch.wants_output;
    batch.tokens.assign(std::istream_iterator<llama_token>(words), {});
    if (batch.tokens.empty()) fail("a batch has no tokens");
    return batch;
}

int through_decode(llama_context *context, const Batch &batch) {
    const int count = batch.tokens.size();
    llama_batch entries = llama_batch_init(count, 0, 1);
    entries.n_tokens = count;
    for (int i = 0; i < count; i++) {
        entries.token[i] = batch.tokens[i];
        entries.pos[i] = batch.position + i;
        entries.n_seq_id[i] = 1;
        entries.seq_id[i][0] = batch.sequence;
        entries.logits[i] = batch.wants_output && i == count - 1;
    }
    const int status = llama_decode(context, entries);
    llama_batch_free(entries);
    return status;
}

int through_process(llama_context *context, const Batch &batch) {
    llama_batch_ext *entries = llama_batch_ext_init(context);
    llama_pos position = batch.position;
    int index = -1;
    for (const llama_token token : batch.tokens) {
        index = llama_batch_ext_add_token(entries, batch.sequence, token);
        llama_batch_ext_set_pos(entries, index, &position);
        position++;
    }
    llama_batch_ext_set_output_logits(entries, index, batch.wants_output);
    const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, entries);
    llama_batch_ext_free(entries);
    return status;
}

Answer decode(llama_context *context, decltype(&through_decode) run, const Batch &batch) {
    const auto start = Clock::now();
    const int status = run(context, batch);
    if (status != 0) fail("a batch failed with code " + std::to_string(status));
    // Only this waits for the GPU. Waiting after every batch would hide a race with kvkeep.
    const float *logits = nullptr;
    if (batch.wants_output) {
        logits = llama_get_logits_ith(context, batch.tokens.size() - 1);
        if (!logits) fail("a batch gave no logits");
    }
    return {Clock::now() - start, logits};
}

void remove_rows(llama_context *context, std::istream &words) {
    llama_seq_id sequence;
    llama_pos position;
    if (!(words >> sequence >> position)) fail("remove needs a sequence and a position");
    llama_memory_seq_rm(llama_get_memory(context), sequence, position, -1);
}

Milliseconds reload(llama_context *context, std::istream &words) {
    llama_seq_id sequence;
    if (!(words >> sequence)) fail("reload needs a sequence");
    std::vector<uint8_t> state(llama_state_seq_get_size(context, sequence));
    const size_t size = llama_state_seq_get_data(context, state.data(), state.size(), sequence);
    llama_memory_seq_rm(llama_get_memory(context), sequence, -1, -1);

    const auto start = Clock::now();
    if (!llama_state_seq_set_data(context, state.data(), size, sequence)) fail("cannot reload");
    llama_synchronize(context);
    return Clock::now() - start;
}

// A nap outlasts the 100 ms after which a sequence's last rows are saved. How long the saving takes
// depends on the machine, and shows in the processor time of all threads.
void rest() {
    for (int naps = 0; naps < 100; naps++) {
        const std::clock_t before = std::clock();
        std::this_thread::sleep_for(std::chrono::milliseconds(250));
        if (naps > 0 && std::clock() - before < CLOCKS_PER_SEC / 100) return;
    }
}

llama_context *open_context(llama_model *model, const Settings &settings) {
    llama_context_params params = llama_context_default_params();
    params.n_seq_max = 2;
    params.swa_full = false;
    params.n_ctx = settings.number("cells");
    params.n_batch = settings.number("batch");
    params.n_ubatch = settings.number("ubatch");
    params.n_threads = params.n_threads_batch = settings.number("threads");
    params.kv_unified = settings.number("unified");
    params.flash_attn_type =
        settings.number("flash") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = settings.type("type_k");
    params.type_v = settings.type("type_v");
    return llama_init_from_model(model, params);
}

void log_problems(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

}  // namespace

int main(int argc, char **argv) {
    const Settings settings(argc, argv);
    const auto run = settings.text("call") == "llama_process" ? through_process : through_decode;

    llama_log_set(log_problems, nullptr);
    llama_backend_init();
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = settings.number("gpu_layers");
    llama_model *model = llama_model_load_from_file(settings.text("model").c_str(), params);
    if (!model) fail("cannot load " + settings.text("model"));
    llama_context *context = open_context(model, settings);
    if (!context) fail("cannot make a context");
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));

    for (std::string line; std::getline(std::cin, line);) {
        std::istringstream words(line);
        std::string call;
        words >> call;
        Answer answer;
        if (call == "decode") answer = decode(context, run, parse(words));
        else if (call == "remove") remove_rows(context, words);
        else if (call == "reload") answer.time = reload(context, words);
        else if (call == "rest") rest();
        else fail("not a call: " + line);

        const Counters counted = std::exchange(counters, {});
        std::printf("%ld %ld %f", counted.tokens, counted.cuda_graph_launches, answer.time.count());
        // Nine digits tell any two floats apart.
        for (int i = 0; answer.logits && i < vocabulary; i++) {
            std::printf(" %.9g", answer.logits[i]);
        }
        std::printf("\n");
    }
    llama_free(context);
    llama_model_free(model);
}
