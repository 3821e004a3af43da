#include "table/rollups/partitioning.hpp"

#include "core/hash.hpp"
#include "pg/ddl/ddl.hpp"
#include "table/definition/guard.hpp"
#include "table/rollups/horizon.hpp"

extern "C" {
#include "catalog/partition.h"
#include "commands/tablespace.h"
#include "parser/parse_coerce.h"
#include "partitioning/partbounds.h"
#include "partitioning/partdesc.h"
#include "utils/date.h"
#include "utils/datetime.h"
#include "utils/partcache.h"
}

namespace trickle::table {

namespace {

[[noreturn]] void refuse_partitioning(const char *problem) {
    ereport(ERROR, errcode(ERRCODE_INVALID_PARAMETER_VALUE),
            errmsg("invalid value for argument \"partition_by\": %s", problem),
            errhint("Give a column of dates, timestamps or integers and a width, as in 'day, 1 month'."));
    pg_unreachable();
}

int64 floor_to(int64 value, int64 step) {
    return value - ((value % step) + step) % step;
}

/// Ranges of one width. Those of months and years begin with a calendar one, and weeks on a Monday.
class Grid {
  public:
    Grid(Oid type, const char *width) : type_(type) {
        if (type == INT2OID || type == INT4OID || type == INT8OID) {
            step_ = pg_strtoint64(width);
        } else if (type == DATEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID) {
            const Interval &span = *DatumGetIntervalP(
                DirectFunctionCall3(interval_in, CStringGetDatum(width), InvalidOid, Int32GetDatum(-1)));
            constexpr int max_days = 100 * 366;
            if (span.day < 0 || span.time < 0 || span.day > max_days || span.month > max_days / 30 ||
                span.time > max_days * USECS_PER_DAY || (span.month != 0 && (span.day != 0 || span.time != 0)))
                refuse_partitioning(
                    "the width must be positive, at most 100 years, and either in months or without them");
            is_in_months_ = span.month != 0;
            step_ = is_in_months_ ? span.month : span.day * USECS_PER_DAY + span.time;
        } else {
            refuse_partitioning(psprintf("the column is of type %s", format_type_be(type)));
        }
        if (step_ <= 0 || (type == DATEOID && !is_in_days()))
            refuse_partitioning("the width must be positive, and whole days for a date");
    }

    /// The range that the value is in. Empty for one that is infinite, or near to that.
    std::optional<std::pair<Datum, Datum>> range_of(Datum value) const {
        auto number = static_cast<int64>(type_ == INT2OID                       ? DatumGetInt16(value)
                                         : type_ == INT4OID || type_ == DATEOID ? DatumGetInt32(value)
                                                                                : DatumGetInt64(value));
        if (TypeCategory(type_) == TYPCATEGORY_NUMERIC) {
            int64 limit = type_ == INT2OID ? INT16_MAX : type_ == INT4OID ? INT32_MAX : INT64_MAX;
            if (number > limit - step_ || number < step_ - limit)
                return std::nullopt;
            return std::pair(Int64GetDatum(floor_to(number, step_)), Int64GetDatum(floor_to(number, step_) + step_));
        }
        constexpr int64 days = 1800 * 365;
        if (int64 limit = type_ == DATEOID ? days : days * USECS_PER_DAY; number < -limit || number > limit)
            return std::nullopt;
        int64 place = place_of(number);
        // Local midnight can come twice.
        place -= edge(place) > number ? step_ : 0;
        return std::pair(Int64GetDatum(edge(place)), Int64GetDatum(edge(place + step_)));
    }

    bool operator==(const Grid &) const = default;

  private:
    static constexpr Timestamp monday = 2 * USECS_PER_DAY;

    bool is_in_days() const { return is_in_months_ || step_ % USECS_PER_DAY == 0; }
    bool is_local() const { return type_ == TIMESTAMPTZOID && is_in_days(); }

    /// In months since the year 0, or in microseconds since that Monday.
    int64 place_of(int64 value) const {
        Timestamp time = type_ == DATEOID ? value * USECS_PER_DAY
                         : is_local()     ? DatumGetTimestamp(DirectFunctionCall1(timestamptz_timestamp, value))
                                          : value;
        if (!is_in_months_)
            return floor_to(time - monday, step_);
        int year, month, day;
        j2date(static_cast<int>(floor_to(time, USECS_PER_DAY) / USECS_PER_DAY + POSTGRES_EPOCH_JDATE), &year, &month,
               &day);
        return floor_to(year * MONTHS_PER_YEAR + month - 1, step_);
    }

    int64 edge(int64 place) const {
        Timestamp time =
            is_in_months_
                ? (date2j(static_cast<int>(place / MONTHS_PER_YEAR), static_cast<int>(place % MONTHS_PER_YEAR) + 1, 1) -
                   POSTGRES_EPOCH_JDATE) *
                      USECS_PER_DAY
                : place + monday;
        return type_ == DATEOID ? time / USECS_PER_DAY
               : is_local()     ? DatumGetTimestampTz(DirectFunctionCall1(timestamp_timestamptz, time))
                                : time;
    }

    Oid type_;
    int64 step_ = 0;
    bool is_in_months_ = false;
};

Oid type_of_partition_column(Oid table) {
    return getBaseType(pg::live_columns(table)[partition_column(table)]->atttypid);
}

/// Such as p20260901, or p20260901_1300.
const char *label_for(Datum start, Oid type) {
    std::string_view text = portable_value(start, type);
    if (TypeCategory(type) == TYPCATEGORY_NUMERIC)
        return psprintf("p%s%s", text[0] == '-' ? "m" : "", text.data() + (text[0] == '-'));
    StringInfo label = makeStringInfo();
    appendStringInfoChar(label, 'p');
    constexpr std::size_t date_size = 10, time_size = 6;
    for (char c : text.substr(0, text.substr(date_size, time_size) == " 00:00" ? date_size : date_size + time_size))
        if (c != '-' && c != ':')
            appendStringInfoChar(label, c == ' ' ? '_' : c);
    return label->data;
}

Oid file_digest(Oid table) {
    HeapTuple row = SearchSysCacheCopy1(RELOID, table);
    return row ? static_cast<Oid>(core::hash_bytes(core::bytes_of(pg::form_of<FormData_pg_class>(row).relfilenode), 0))
               : 0;
}

} // namespace

PartitionBy PartitionBy::parse(const char *text) {
    const char *comma = strrchr(text, ',');
    List *names = comma ? pg::parse_qualified_name(pnstrdup(text, comma - text)) : NIL;
    if (list_length(names) != 1)
        refuse_partitioning("it must be one column, a comma and a width");
    return {strVal(linitial(names)), comma + 1 + strspn(comma + 1, " ")};
}

bool PartitionBy::describes(const Definition &definition) const {
    Oid table = definition.table;
    return definition.partition_width &&
           namestrcmp(&pg::live_columns(table)[partition_column(table)]->attname, column) == 0 &&
           Grid(type_of_partition_column(table), width) ==
               Grid(type_of_partition_column(table), definition.partition_width);
}

Oid create_partitioned_table(RangeVar *name, List *columns, PartitionBy by) {
    std::span<ColumnDef *> all = pg::each<ColumnDef>(columns);
    auto found = std::ranges::find(all, std::string_view(by.column), &ColumnDef::colname);
    if (found == all.end())
        ereport(ERROR, errcode(ERRCODE_UNDEFINED_COLUMN),
                errmsg("partition column \"%s\" is not a column of the query", by.column),
                errhint("Name the column as the select list does."));
    [[maybe_unused]] Grid checked(getBaseType((*found)->typeName->typeOid), by.width);
    Oid schema = RangeVarGetCreationNamespace(name);
    pg::run_sql("CREATE TABLE %s (%s) PARTITION BY RANGE (%s)",
                quote_qualified_identifier(get_namespace_name(schema), name->relname),
                pg::joined(all,
                           [](const ColumnDef *column) {
                               return psprintf("%s %s", quote_identifier(column->colname),
                                               pg::declared_type({column->typeName->typeOid, column->typeName->typemod,
                                                                  column->collOid}));
                           }),
                quote_identifier(by.column));
    return get_relname_relid(name->relname, schema);
}

int partition_column(Oid table) {
    Relation relation = table_open(table, AccessShareLock);
    PartitionKey key = RelationGetPartitionKey(relation);
    if (key == nullptr || key->strategy != PARTITION_STRATEGY_RANGE || key->partnatts != 1 || key->partattrs[0] <= 0)
        refuse_partitioning("the table is not partitioned by ranges of one column");
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(relation);
    auto column = std::ranges::find(columns, key->partattrs[0], &FormData_pg_attribute::attnum) - columns.begin();
    table_close(relation, NoLock);
    return static_cast<int>(column);
}

pg::Vector<Oid> holders_of_rows(Oid table) {
    return get_rel_relkind(table) == RELKIND_PARTITIONED_TABLE ? pg::children_of(table, nullptr)
                                                               : pg::Vector<Oid>{table};
}

Oid stream_table_of(Oid relation) {
    pg::Vector<Oid> parents = get_rel_relispartition(relation) ? pg::parents_of(relation) : pg::Vector<Oid>();
    Oid table = parents.empty() ? relation : parents[0];
    return find_definition(table) ? table : InvalidOid;
}

bool records_own_changes(Oid relation) {
    return get_rel_relkind(relation) == RELKIND_RELATION && find_definition(relation);
}

Oid files_of(Oid table) {
    Relation relation = table_open(table, NoLock);
    Oid files = pg::file_number(relation);
    table_close(relation, NoLock);
    for (Oid partition : OidIsValid(files) ? pg::Vector<Oid>() : holders_of_rows(table))
        files += file_digest(partition);
    return files;
}

Router::Router(const Definition &definition, Oid &files)
    : definition_(definition), files_(files), column_(partition_column(definition.table)),
      type_(type_of_partition_column(definition.table)) {}

/// With no value, the default partition.
Oid Router::find(pg::NullableValue value) const {
    Relation table = table_open(definition_.table, NoLock);
    PartitionKey key = RelationGetPartitionKey(table);
    PartitionDesc partitions = RelationGetPartitionDesc(table, true);
    int index = partitions->nparts == 0 ? -1 : partitions->boundinfo->default_index;
    if (bool is_equal; value && partitions->nparts > 0)
        index = partitions->boundinfo
                    ->indexes[1 + partition_range_datum_bsearch(key->partsupfunc, key->partcollation,
                                                                partitions->boundinfo, 1, &*value, &is_equal)];
    Oid found = index < 0 ? InvalidOid : partitions->oids[index];
    table_close(table, NoLock);
    return found;
}

void Router::create(pg::NullableValue value) {
    Oid table = definition_.table, schema = get_rel_namespace(table), tablespace = get_rel_tablespace(table);
    std::optional<std::pair<Datum, Datum>> range =
        value ? Grid(type_, definition_.partition_width).range_of(*value) : std::nullopt;
    const char *name = ChooseRelationName(get_rel_name(table), nullptr,
                                          range ? label_for(range->first, type_) : "default", schema, false);
    const char *qualified = quote_qualified_identifier(get_namespace_name(schema), name);
    auto literal = [&](Datum bound) { return quote_literal_cstr(portable_value(bound, type_)); };
    pg::run_sql("CREATE TABLE %s (LIKE %s INCLUDING CONSTRAINTS INCLUDING STORAGE INCLUDING COMPRESSION) USING heap "
                "WITH (fillfactor = 80) %s",
                qualified, pg::qualified_name(table),
                OidIsValid(tablespace) ? psprintf("TABLESPACE %s", quote_identifier(get_tablespace_name(tablespace)))
                                       : "");
    Oid partition = get_relname_relid(name, schema);
    // Default privileges would let others past the table's own grants and policies.
    pg::forget_grants(partition);
    pg::set_full_replica_identity(partition);
    pg::run_sql("ALTER TABLE %s ATTACH PARTITION %s %s", pg::qualified_name(table), qualified,
                range ? psprintf("FOR VALUES FROM (%s) TO (%s)", literal(range->first), literal(range->second))
                      : "DEFAULT");
    guard_partition(partition, table);
    files_ += file_digest(partition);
}

Oid Router::partition_for(engine::Row row) {
    pg::NullableValue value = row.nulls[column_] ? pg::NullableValue() : row.values[column_];
    if (Oid partition = value ? find(value) : InvalidOid; OidIsValid(partition))
        return partition;
    if (value && !Grid(type_, definition_.partition_width).range_of(*value))
        value.reset();
    if (!OidIsValid(find(value)))
        create(value);
    return find(value);
}

} // namespace trickle::table
