// The scalar functions that the engine's queries and indexes call, but for spread(), which is with the sums.
#include "engine/storage/key_hash.hpp"
#include "plan/stages/types.hpp"
#include "plan/dependencies/purity.hpp"

extern "C" {
#include "utils/date.h"
}

using namespace trickle;

namespace {

/// The arguments of a function that takes any types.
struct AnyArguments {
    engine::RowShape shape;
    engine::KeyColumns keys;
    pg::Vector<int> columns;
    engine::RowBuffer row;

    /// With the values of this call, normalized.
    static const AnyArguments &of(FunctionCallInfo fcinfo);
};

pg::Vector<pg::ColumnType> argument_types(FunctionCallInfo fcinfo) {
    Node *call = fcinfo->flinfo->fn_expr;
    if (call == nullptr || !IsA(call, FuncExpr))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
                errmsg("this function can only be called in an expression"));
    pg::Vector<pg::ColumnType> types = pg::types_of(castNode(FuncExpr, call)->args);
    for (int i = 0; i < types.size(); i++) {
        if (get_typlen(types[i].type) < -1)
            ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH), errmsg("cannot hash argument %d", i + 1),
                    errhint("Cast it to a type that a table can hold."));
        // The same value may come with or without its length, and must hash the same.
        types[i].typmod = -1;
    }
    return types;
}

const AnyArguments &AnyArguments::of(FunctionCallInfo fcinfo) {
    if (fcinfo->flinfo->fn_extra == nullptr)
        fcinfo->flinfo->fn_extra = pg::in_context(fcinfo->flinfo->fn_mcxt, [&] {
            pg::Vector<pg::ColumnType> types = argument_types(fcinfo);
            return pg::make<AnyArguments>(engine::RowShape(types.span()), engine::KeyColumns(types.span(), {}),
                                          pg::first_numbers(types.size()), engine::RowBuffer(types.size()));
        });
    const auto *arguments = static_cast<AnyArguments *>(fcinfo->flinfo->fn_extra);
    for (int i = 0; i < PG_NARGS(); i++)
        arguments->row.set(i, PG_GETARG_DATUM(i), PG_ARGISNULL(i));
    arguments->shape.normalize(arguments->row, arguments->row.values, arguments->row.nulls);
    return *arguments;
}

double seconds_in(const Interval &span, double days_per_month) {
    return (span.month * days_per_month + span.day) * SECS_PER_DAY + static_cast<double>(span.time) / USECS_PER_SEC;
}

} // namespace

TRICKLE_ROW_FUNCTION(trickle_row_hash) {
    const AnyArguments &arguments = AnyArguments::of(fcinfo);
    PG_RETURN_INT64(arguments.shape.hash(arguments.row, arguments.columns.span()));
}

TRICKLE_ROW_FUNCTION(trickle_key_hash) {
    const AnyArguments &arguments = AnyArguments::of(fcinfo);
    PG_RETURN_INT64(arguments.keys.hash(arguments.row));
}

/// A value's binary image and a byte more, so that null has one of its own.
TRICKLE_ROW_FUNCTION(trickle_image) {
    const AnyArguments &arguments = AnyArguments::of(fcinfo);
    Datum scratch;
    std::string_view bytes = PG_ARGISNULL(0) ? std::string_view() : arguments.shape.image(0, arguments.row, scratch);
    auto *image = static_cast<bytea *>(palloc(VARHDRSZ + bytes.size() + 1));
    SET_VARSIZE(image, VARHDRSZ + bytes.size() + 1);
    *std::copy(bytes.begin(), bytes.end(), VARDATA(image)) = PG_ARGISNULL(0) ? 'N' : 'V';
    PG_RETURN_BYTEA_P(image);
}

/// Whether the values fit in an entry of a B-tree together.
TRICKLE_ROW_FUNCTION(trickle_is_short) {
    const AnyArguments &arguments = AnyArguments::of(fcinfo);
    std::size_t bytes = 0;
    for (int i = 0; i < PG_NARGS(); i++)
        if (Datum scratch; !PG_ARGISNULL(i))
            bytes += arguments.shape.image(i, arguments.row, scratch).size();
    PG_RETURN_BOOL(bytes <= plan::max_key_bytes);
}

/// ntile() of the row with this number. The first tiles take a row more where they cannot all be the same size.
TRICKLE_ROW_FUNCTION(trickle_tile) {
    int64 before = PG_GETARG_INT64(0) - 1, rows = PG_GETARG_INT64(1), tiles = std::max<int64>(PG_GETARG_INT64(2), 1);
    if (before < 0 || rows < 0 || rows == INT64_MAX)
        PG_RETURN_NULL();
    int64 size = rows / tiles, larger = rows % tiles;
    int64 tile = before / (size + 1) < larger ? before / (size + 1) : (before - larger) / std::max<int64>(size, 1);
    PG_RETURN_INT32(static_cast<int32>(tile + 1));
}

/// The error makes the refresh run the query itself.
TRICKLE_ROW_FUNCTION(trickle_names_no_moment) {
    if (!PG_ARGISNULL(0) && plan::names_a_moment(pg::payload(PG_GETARG_DATUM(0))))
        ereport(ERROR, errcode(ERRCODE_INVALID_DATETIME_FORMAT),
                errmsg("a value such as 'now' or 'today' is read as a date or a time"),
                errhint("Store the date itself, since what such a word means changes by itself."));
    PG_RETURN_BOOL(true);
}

/// A time as seconds from 1970, or an interval as seconds where a month has 30 days, as in comparisons.
TRICKLE_ROW_FUNCTION(trickle_seconds) {
    Oid type = getBaseType(get_fn_expr_argtype(fcinfo->flinfo, 0));
    if (type == INTERVALOID)
        PG_RETURN_FLOAT8(seconds_in(*PG_GETARG_INTERVAL_P(0), DAYS_PER_MONTH));
    if (type != DATEOID && type != TIMESTAMPOID && type != TIMESTAMPTZOID)
        ereport(ERROR, errcode(ERRCODE_DATATYPE_MISMATCH), errmsg("type %s is not a time", format_type_be(type)));
    double seconds = type == DATEOID ? static_cast<double>(PG_GETARG_DATEADT(0)) * SECS_PER_DAY
                                     : static_cast<double>(PG_GETARG_TIMESTAMP(0)) / USECS_PER_SEC;
    PG_RETURN_FLOAT8(seconds + double{POSTGRES_EPOCH_JDATE - UNIX_EPOCH_JDATE} * SECS_PER_DAY);
}

/// About how far an interval moves a time.
TRICKLE_ROW_FUNCTION(trickle_calendar_seconds) {
    constexpr double gregorian_year = 365.2425;
    PG_RETURN_FLOAT8(seconds_in(*PG_GETARG_INTERVAL_P(0), gregorian_year / MONTHS_PER_YEAR));
}

/// The other arguments are for the planner of circuits. See plan::changing_near().
TRICKLE_ROW_FUNCTION(trickle_changes_near) {
    fcinfo->isnull = PG_ARGISNULL(0);
    return PG_GETARG_DATUM(0);
}

TRICKLE_ROW_FUNCTION(trickle_is_single_row) {
    if (PG_GETARG_INT64(0) > 1)
        ereport(ERROR, errcode(ERRCODE_CARDINALITY_VIOLATION),
                errmsg("more than one row returned by a subquery used as an expression"));
    PG_RETURN_BOOL(true);
}

/// The number of the last row that OFFSET and LIMIT let through.
TRICKLE_ROW_FUNCTION(trickle_last_place) {
    int64 skipped = PG_ARGISNULL(0) ? 0 : PG_GETARG_INT64(0), taken = PG_ARGISNULL(1) ? INT64_MAX : PG_GETARG_INT64(1);
    if (skipped < 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_ROW_COUNT_IN_RESULT_OFFSET_CLAUSE),
                errmsg("OFFSET must not be negative"));
    if (taken < 0)
        ereport(ERROR, errcode(ERRCODE_INVALID_ROW_COUNT_IN_LIMIT_CLAUSE), errmsg("LIMIT must not be negative"));
    PG_RETURN_INT64(skipped + std::min(taken, INT64_MAX - skipped));
}
