#include "engine/storage/arrangement.hpp"

#include "pg/ddl/ddl.hpp"
#include "pg/session/roles.hpp"
#include "pg/values/values.hpp"
#include "plan/stages/block.hpp"
#include "engine/storage/ordered_scan.hpp"
#include "engine/nearest/search.hpp"
#include "plan/rewrites/ranges.hpp"
#include "plan/stages/types.hpp"

namespace trickle::engine {

namespace {

using Kind = plan::Stage::Kind;

/// Whether its rows are followed by their hash, and by state that changes while they stay.
bool has_state(const plan::Stage &stage) {
    return (stage.kind == Kind::Fold && !stage.fold.is_shown_whole) || reads_itself(stage);
}

pg::Vector<int> locating_columns(const plan::Stage &stage) {
    if (stage.kind == Kind::Nearest)
        return whole_row(stage.nearest.outer_columns);
    return has_state(stage)
               ? pg::Vector<int>{stage.columns.size()}
               : whole_row(stage.kind == Kind::Clock || stage.kind == Kind::Window ? 0 : stage.columns.size());
}

void create_index(Oid table, const char *method, const char *columns, const char *predicate = "") {
    pg::run_as_extension_owner([&] {
        pg::run_sql("CREATE INDEX ON %s USING %s (%s) %s", pg::qualified_name(table), method, columns, predicate);
    });
}

/// What lets a keyed stage find the rows of a key in its input.
void index_for_keys(const plan::Stage &reader, Oid table) {
    const plan::Keyed &keyed = reader.keyed;
    const pg::Vector<pg::ColumnType> &columns = reader.keyed_input().columns;
    const char *hash = psprintf("c%d", columns.size());
    const char *ordered =
        keyed.top && keyed.top->order ? psprintf("%s, %s", hash, index_order(columns, keyed.top->order)) : hash;
    if (keyed.top && keyed.fits_column) {
        create_index(table, "btree", ordered, psprintf("WHERE c%d", keyed.fits_column));
        create_index(table, "btree", hash, psprintf("WHERE NOT c%d", keyed.fits_column));
    } else {
        create_index(table, "btree", ordered);
    }
}

struct JoinIndex {
    pg::Vector<int> columns;
    Oid method;
    bool operator==(const JoinIndex &other) const {
        return method == other.method && std::ranges::equal(columns, other.columns);
    }
};

bool has_index(Oid table_oid, const JoinIndex &wanted) {
    Relation table = table_open(table_oid, AccessShareLock);
    List *indexes = RelationGetIndexList(table);
    table_close(table, NoLock);
    return std::ranges::any_of(pg::oids(indexes), [&](Oid oid) {
        Relation index = index_open(oid, AccessShareLock);
        JoinIndex found = {{}, RelationGetIndexPredicate(index) ? InvalidOid : index->rd_rel->relam};
        for (int i = 0; i < std::min<int>(index->rd_index->indnkeyatts, wanted.columns.size()); i++)
            found.columns.push_back(index->rd_index->indkey.values[i] - 1);
        index_close(index, NoLock);
        return found == wanted;
    });
}

/// For each way in which stages look up this one's rows.
pg::Vector<JoinIndex> join_indexes(const plan::Circuit &circuit, const plan::Stage &stage) {
    pg::Vector<JoinIndex> indexes;
    auto add = [&](const plan::Block &block, int input) {
        for (const Bitmapset *lookup : plan::lookup_columns(block, input)) {
            if (finds_partition(stage, lookup))
                continue;
            pg::Vector<int> ordered, hashed;
            for (int bytes = 0; int number : pg::members(lookup)) {
                // A B-tree cannot hold a long value.
                pg::ColumnType type = stage.columns[number - 1];
                if (bytes + plan::max_bytes_of(type) <= plan::max_key_bytes && ordered.size() < INDEX_MAX_KEYS &&
                    OidIsValid(GetDefaultOpClass(type.type, BTREE_AM_OID))) {
                    bytes += plan::max_bytes_of(type);
                    ordered.push_back(number - 1);
                } else if (hashed.empty() && OidIsValid(lookup_type_cache(type.type, TYPECACHE_HASH_PROC)->hash_proc)) {
                    hashed.push_back(number - 1);
                }
            }
            if (!ordered.empty())
                indexes.intern({ordered, BTREE_AM_OID});
            // A hash index is slow to take many rows with one value, as a later column is likely to have.
            if (!hashed.empty() && (ordered.empty() || hashed[0] < ordered[0]))
                indexes.intern({hashed, HASH_AM_OID});
        }
        for (const plan::RangeUse &use : plan::range_uses(block, input))
            if (use.can_index_stage())
                indexes.intern({{castNode(Var, use.value)->varattno - 1}, use.method});
    };
    for (const plan::Stage *reader : circuit.stages)
        for (const plan::Block *block : reader->blocks())
            for (int input = 0; input < block->inputs.size(); input++)
                if (block->inputs[input].stage == &stage && !stage.has_one_row() &&
                    (reader->kind != Kind::Nearest || block != reader->input.begin() || input > 0))
                    add(*block, input);
    auto is_served = [all = indexes.copy()](const JoinIndex &index) {
        return std::ranges::any_of(all, [&](const JoinIndex &other) {
            return other.method == index.method && other.columns.size() > index.columns.size() &&
                   std::ranges::equal(index.columns, other.columns.span().first(index.columns.size()));
        });
    };
    indexes.keep_if(std::not_fn(is_served));
    return indexes;
}

} // namespace

pg::Vector<pg::ColumnType> arrangement_columns(const plan::Stage &stage) {
    pg::Vector<pg::ColumnType> columns = stage.columns.copy();
    if (stage.kind == Kind::Fixpoint)
        columns.append(std::array<pg::ColumnType, 4>{{{INT8OID}, {INT8OID}, {INT8OID}, {INT8OID}}});
    else if (has_state(stage))
        columns.append(std::array<pg::ColumnType, 2>{{{INT8OID}, {BYTEAOID}}});
    return columns;
}

Oid create_arrangement(const plan::Stage &stage, Oid parent) {
    List *columns = NIL;
    for (pg::ColumnType type : arrangement_columns(stage)) {
        ColumnDef *column = pg::column_definition(psprintf("c%d", list_length(columns) + 1), type);
        column->is_not_null = list_length(columns) == stage.columns.size();
        columns = lappend(columns, column);
    }
    // Groups are updated again and again, which is far cheaper when there is room on their page.
    List *options = has_state(stage) ? list_make1(pg::storage_option("fillfactor", "90")) : NIL;
    Oid table = pg::create_private_table("arrangement", parent, columns, pg::owner_of(parent), options);
    if (reads_itself(stage))
        create_index(table, "btree", column_list(table, locating_columns(stage)));
    return table;
}

void index_arrangement(const plan::Circuit &circuit, const plan::Stage &stage, Oid table) {
    if (stage.kind == Kind::Fold)
        create_index(table, "btree", column_list(table, locating_columns(stage)));
    else if (!has_state(stage) && !locating_columns(stage).empty())
        create_hash_index(table, locating_columns(stage));
    if (stage.ordering.clauses)
        create_ordered_index(stage, table);
    if (stage.kind == Kind::Keyed)
        create_index(table, "btree", column_list(table, {stage.columns.size() - 1}));
    for (const plan::Stage *reader : circuit.stages)
        if (reader->kind == Kind::Keyed && &reader->keyed_input() == &stage)
            index_for_keys(*reader, table);

    if (stage.nearest.search == plan::Nearest::Search::Distance)
        create_distance_indexes(stage, table);
    index_for_joins(circuit, stage, table);
}

void index_for_joins(const plan::Circuit &circuit, const plan::Stage &stage, Oid table) {
    for (JoinIndex index : join_indexes(circuit, stage))
        if (!has_index(table, index))
            create_index(table, get_am_name(index.method), column_list(table, index.columns));
}

std::optional<Locator> locate_arrangement(const plan::Stage &stage, Oid table) {
    bool fits = has_columns(table, arrangement_columns(stage).span()) &&
                (!stage.ordering.clauses || has_ordered_index(stage, table));
    return fits ? find_locator(table, locating_columns(stage)) : std::nullopt;
}

bool has_columns(Oid table_oid, std::span<const pg::ColumnType> types) {
    Relation table = try_table_open(table_oid, AccessShareLock);
    if (table == nullptr)
        return false;
    pg::Vector<Form_pg_attribute> columns = pg::live_columns(table);
    table_close(table, NoLock);
    return std::equal(
        columns.begin(), columns.end(), types.begin(), types.end(), [](Form_pg_attribute column, pg::ColumnType type) {
            return column->atttypid == type.type && column->attcollation == type.collation && !column->attgenerated;
        });
}

} // namespace trickle::engine
