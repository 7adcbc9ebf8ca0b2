"""A program on llama-cpp-python that knows nothing of kvkeep.

    complete.py MODEL LOADER [OTHER_LLAMA_CPP]

It reads prompts as lines of tokens, and prints the log-probabilities behind each as a line of JSON.
LOADER names the function that loads the model. OTHER_LLAMA_CPP is tests/c/script.c as a library on
another llama.cpp, which runs in the same process, on an empty script, between any two prompts.
"""

import ctypes
import importlib
import json
import sys


def run_other(library: str, model: str) -> None:
    arguments = [b"script", model.encode(), b"256", b"1"]
    status = ctypes.CDLL(library).main(len(arguments), (ctypes.c_char_p * 4)(*arguments))
    assert status == 0


def main() -> None:
    model, loader, *others = sys.argv[1:]
    # It is installed only in the environment that runs this.
    llama_cpp = importlib.import_module("llama_cpp")
    llama_cpp.llama_cpp.llama_model_load_from_file = getattr(llama_cpp, loader)
    llama = llama_cpp.Llama(model, n_ctx=1024, n_threads=1, n_threads_batch=1, verbose=False)
    for line in sys.stdin.readlines():
        tokens = [int(token) for token in line.split()]
        # This keeps what the last prompt shares with this one, and removes the rest.
        next(llama.generate(tokens, temp=0))
        logits = llama_cpp.llama_get_logits_ith(llama.ctx, -1)[: llama.n_vocab()]
        print(json.dumps(llama.logits_to_logprobs(logits).tolist()))
        for other in others:
            run_other(other, model)


if __name__ == "__main__":
    main()
