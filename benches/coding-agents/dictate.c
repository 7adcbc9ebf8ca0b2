// A preload that makes llama-server generate the tokens in REPLY_FILE, from its end to its start.
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

// It stands in for common_sampler_sample, and needs none of its arguments.
int32_t next_token(void) __asm__("_Z21common_sampler_sampleP14common_samplerP13llama_contextib");

int32_t next_token(void) {
    int32_t token;
    int file = open(getenv("REPLY_FILE"), O_RDWR | O_CLOEXEC);
    off_t last = lseek(file, -(off_t)sizeof token, SEEK_END);
    if (last < 0 || read(file, &token, sizeof token) < 0 || ftruncate(file, last) != 0) abort();
    close(file);
    return token;
}
