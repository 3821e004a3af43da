// Reporting the tests of a conformance kit, as rows (test, passed, detail).
#pragma once

#include "pg/fence.hpp"
#include "pg/values/values.hpp"

namespace trickle::pg {

/// A test passes unless it raises. What it allocates goes with it.
template <class Test>
void report_test(FunctionCallInfo fcinfo, const char *name, Test test) {
    MemoryContext context = make_context("trickle test");
    ErrorData *error = in_context(context, [&] { return attempt(test); });
    return_row(fcinfo,
               {CStringGetTextDatum(name), BoolGetDatum(!error), text_or_null(error ? error->message : nullptr)});
    MemoryContextDelete(context);
}

inline void expect(bool holds, const char *otherwise) {
    if (!holds)
        ereport(ERROR, errcode(ERRCODE_ASSERT_FAILURE), errmsg_internal("%s", otherwise));
}

} // namespace trickle::pg
