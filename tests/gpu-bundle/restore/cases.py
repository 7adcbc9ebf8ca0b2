"""The settings under which a restore is checked."""

import os
from dataclasses import dataclass, replace
from itertools import product

ALL_LAYERS = -1
# Enough steps for ggml to capture a CUDA graph and to replay it.
REPLY_TOKENS = 12
CHECKPOINT_MODELS = ("hybrid", "swa")


@dataclass(frozen=True)
class Case:
    model: str
    prompt_tokens: int
    batch: int
    threads: int
    call: str = "llama_decode"
    flash: bool = True
    unified: bool = True
    kv_type: str = "f16"
    gpu_layers: int = ALL_LAYERS
    # A timed prompt has the context to itself. Otherwise a neighbour generates between its batches.
    timed: bool = False
    # The pools that it is also restored from. If there are any, stock's state API is timed too.
    pools: tuple[str, ...] = ()
    # Whether it is also stored as q8_0, and restored from that.
    lossy: bool = False
    # Whether a sequence is also left above freed cells, and moved down.
    stranded: bool = False

    @property
    def has_checkpoints(self) -> bool:
        return self.model in CHECKPOINT_MODELS

    @property
    def name(self) -> str:
        words = [
            self.model,
            self.call,
            "flash" if self.flash else "no-flash",
            "unified" if self.unified else "per-sequence",
            self.kv_type,
            "" if self.gpu_layers == ALL_LAYERS else "partial-offload",
            "lossy" if self.lossy else "",
            "stranded" if self.stranded else "",
            f"timed-{self.prompt_tokens + REPLY_TOKENS}" if self.timed else "",
        ]
        return "/".join(filter(None, words))

    def settings(self) -> dict[str, object]:
        """What the decoder is told, apart from the model's path."""
        room = (self.prompt_tokens // self.batch + 2) * self.batch
        return {
            "call": self.call,
            "cells": room if self.unified else 2 * room,
            "batch": self.batch,
            "ubatch": self.batch // 4,
            "threads": self.threads,
            "unified": int(self.unified),
            "flash": int(self.flash),
            "type_k": self.kv_type,
            # llama.cpp cannot quantize V without flash attention.
            "type_v": self.kv_type if self.flash else "f16",
            "gpu_layers": self.gpu_layers,
        }


def all_cases(quick: bool, on_gpu: bool) -> list[Case]:
    """Prompts span several batches, and end in the middle of a page."""
    if quick:
        base = Case("plain", prompt_tokens=601, batch=256, threads=1)
        some_layers = 2
        timed = [replace(base, model="dense-small", timed=True)]
        long_prompt = base.prompt_tokens
    else:
        threads = min(8, len(os.sched_getaffinity(0)))
        base = Case("realistic", prompt_tokens=4501, batch=2048, threads=threads)
        some_layers = 8
        timed = [
            replace(base, model=model, prompt_tokens=tokens, timed=True)
            for model, tokens in product(["realistic", "dense-1b"], [3001, 30001])
        ]
        long_prompt = 28_930 - REPLY_TOKENS
    pooled = replace(base, model="qwen7b-shape", prompt_tokens=long_prompt, kv_type="q8_0")
    timed.append(replace(pooled, timed=True, pools=("ram", "gpu") if on_gpu else ("ram",)))
    both = [True, False]
    offloaded = [
        replace(base, call=call, flash=flash, unified=unified, kv_type=kv_type)
        for call, flash, unified, kv_type in product(
            ["llama_decode", "llama_process"], both, both, ["f16", "q8_0"]
        )
    ]
    partial = replace(base, gpu_layers=some_layers)
    partly_offloaded = [partial, replace(partial, call="llama_process", flash=False, unified=False)]
    checkpointed = [
        Case(model, prompt_tokens=601, batch=256, threads=1, call=call, flash=flash, unified=flash)
        for model in CHECKPOINT_MODELS
        for call, flash in [("llama_process", True), ("llama_decode", False)]
    ]
    small = Case("plain", prompt_tokens=601, batch=256, threads=1, lossy=True)
    lossy = [small, replace(small, flash=False, gpu_layers=2)]
    stranded = [replace(case, lossy=False, stranded=True) for case in lossy]
    return offloaded + partly_offloaded + checkpointed + lossy + stranded + timed
