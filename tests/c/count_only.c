// A preload that skips all arithmetic as no_compute.c does, and counts tokens as count.c does.
#define COUNTED
#include "count.c"
#include "no_compute.c"
