// The server's headers, behind every other library's: they redefine printf, strerror and more as macros.
//
// A server error is a longjmp, which skips destructors. So no code that includes this header keeps an object
// with a destructor on its stack: it allocates in memory contexts, and leaves clean-up to transaction abort.
// The core, which does use destructors and exceptions, is entered through call_core() in fence.hpp.
#pragma once

#include "core/error.hpp"
#include "core/memory.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <new>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#pragma GCC visibility push(default)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wregister"
extern "C" {
#include "postgres.h"

#include "access/detoast.h"
#include "access/genam.h"
#include "access/heapam.h"
#include "access/heaptoast.h"
#include "access/htup_details.h"
#include "access/nbtree.h"
#include "access/relation.h"
#include "access/sysattr.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/catalog.h"
#include "catalog/dependency.h"
#include "catalog/indexing.h"
#include "catalog/namespace.h"
#include "catalog/pg_am.h"
#include "catalog/pg_collation.h"
#include "catalog/pg_foreign_server.h"
#include "catalog/pg_language.h"
#include "catalog/pg_namespace.h"
#include "catalog/pg_proc.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "commands/extension.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "executor/spi.h"
#include "fmgr.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/clauses.h"
#include "optimizer/optimizer.h"
#include "parser/parse_func.h"
#include "parser/parse_relation.h"
#include "parser/parsetree.h"
#include "pgstat.h"
#include "replication/slot.h"
#include "rewrite/rewriteHandler.h"
#include "rewrite/rewriteManip.h"
#include "storage/bufmgr.h"
#include "storage/ipc.h"
#include "storage/latch.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "tcop/tcopprot.h"
#include "utils/acl.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/guc_tables.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/regproc.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"
#include "utils/tuplesort.h"
#include "utils/typcache.h"
#include "utils/xid8.h"
}
#pragma GCC diagnostic pop
#pragma GCC visibility pop

// On 15 this macro is empty, and -fvisibility=hidden would hide the entry points.
#undef PGDLLEXPORT
#define PGDLLEXPORT __attribute__((visibility("default")))

namespace trickle::pg {
/// Raises if the database's declaration of the function may not be this library's. See version.hpp.
void check_version_for_call(FunctionCallInfo fcinfo);
} // namespace trickle::pg

/// Opens the definition of a function that is called for each row, and so does the same in every version.
#define TRICKLE_ROW_FUNCTION(name)                                                                                     \
    extern "C" {                                                                                                       \
    PGDLLEXPORT Datum name(PG_FUNCTION_ARGS);                                                                          \
    PG_FUNCTION_INFO_V1(name);                                                                                         \
    }                                                                                                                  \
    Datum name(PG_FUNCTION_ARGS)

/// Opens the definition of any other function that SQL calls.
#define TRICKLE_SQL_FUNCTION(name)                                                                                     \
    static Datum name##_checked(PG_FUNCTION_ARGS);                                                                     \
    TRICKLE_ROW_FUNCTION(name) {                                                                                       \
        trickle::pg::check_version_for_call(fcinfo);                                                                   \
        return name##_checked(fcinfo);                                                                                 \
    }                                                                                                                  \
    static Datum name##_checked(PG_FUNCTION_ARGS)

#include "pg/compat.hpp"
