// All that an add-on has to do with the server's headers: the mark by which the server knows a module of its own.
#pragma GCC visibility push(default)
extern "C" {
#include "postgres.h"

#include "fmgr.h"

PG_MODULE_MAGIC;
}
#pragma GCC visibility pop
