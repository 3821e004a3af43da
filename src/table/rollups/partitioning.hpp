// Stream tables that are partitioned by ranges of one column.
//
// To a consumer such a table is like any partitioned source. Its partitions have capture triggers, which never fire,
// since a refresh records its changes itself. So consumers hear of a partition that comes or goes in the usual way.
#pragma once

#include "engine/rows.hpp"
#include "table/definition/definition.hpp"

namespace trickle::table {

/// The argument `partition_by`, taken apart.
struct PartitionBy {
    const char *column;
    const char *width;

    static PartitionBy parse(const char *text);
    /// Whether the table is partitioned so.
    bool describes(const Definition &definition) const;
};

/// `columns` are ColumnDefs. Raises unless the width suits the column.
Oid create_partitioned_table(RangeVar *name, List *columns, PartitionBy by);
/// Counted from 0, without dropped columns.
int partition_column(Oid table);

/// The table's partitions in order of OID, or else the table itself. It locks nothing.
pg::Vector<Oid> holders_of_rows(Oid table);
/// The stream table that the relation is, or is a partition of. Else invalid.
Oid stream_table_of(Oid relation);
/// Whether it is a stream table in one piece, whose capture needs no triggers.
bool records_own_changes(Oid relation);
/// Changes when the table or a partition of it is rewritten, and when one comes or goes.
Oid files_of(Oid table);

/// Finds the partitions for rows, and makes those that are missing. That keeps no reader waiting.
class Router {
  public:
    /// It keeps `files` at what files_of() would give if nobody else changed the table.
    Router(const Definition &definition, Oid &files);

    Oid partition_for(engine::Row row);

  private:
    Oid find(pg::NullableValue value) const;
    void create(pg::NullableValue value);

    const Definition &definition_;
    Oid &files_;
    int column_;
    Oid type_;
};

} // namespace trickle::table
