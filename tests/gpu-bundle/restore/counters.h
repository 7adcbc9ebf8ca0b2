// What really reached ggml's back ends, counted below kvkeep's hooks.

#pragma once

struct Counters {
    long tokens = 0;
    long cuda_graph_launches = 0;
};

extern Counters counters;
