typedef double mystery(void *object, int a, float b, int c, int d, int e, int f, int g);

mystery llama_set_mystery, llama_memory_mystery, llama_batch_ext_mystery;
mystery llama_mystery_of_no_consequence;
