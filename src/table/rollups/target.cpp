#include "table/rollups/target.hpp"

#include "engine/storage/apply.hpp"
#include "pg/ddl/ddl.hpp"
#include "pg/ddl/files.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/stages/block.hpp"
#include "table/rollups/partitioning.hpp"
#include "table/rollups/rollup.hpp"
#include "table/refresh/key.hpp"

namespace trickle::table {

namespace {

class TableTarget final : public engine::Target {
  public:
    explicit TableTarget(Compiled &compiled) : compiled_(compiled) {}

    void scan(engine::RowSink sink) const override {
        compiled_.horizon ? scan_range(compiled_, {boundary()}, sink) : engine::scan_table(table(), sink);
    }
    engine::Delta *followed(engine::Delta &change) const override;
    engine::RowCounts write(const engine::Delta &change) const override;

  private:
    Oid table() const { return compiled_.definition.table; }
    plan::Cut boundary() const { return get_rollup(table()).boundary.in(compiled_.horizon->scale()); }
    engine::RowCounts write_to(Oid holder, const engine::Delta &change) const;

    Compiled &compiled_;
};

engine::Delta *TableTarget::followed(engine::Delta &change) const {
    if (!compiled_.horizon || change.size() == 0)
        return &change;
    pg::Formula is_live(compiled_.horizon->scale().condition(compiled_.horizon->key, {boundary()}),
                        compiled_.circuit().root().columns.span());
    engine::Delta *live = engine::Delta::create(change.shape(), change.pool());
    change.each([&](engine::Row row, int64 weight) {
        if (is_live.holds(row.values, row.nulls))
            live->add(row, weight);
    });
    change.release();
    live->finish();
    return live;
}

engine::RowCounts TableTarget::write_to(Oid holder, const engine::Delta &change) const {
    // Only a table that is about to be rebuilt has no index.
    return engine::apply(
        change, engine::find_locator(holder, locating_columns(compiled_.circuit())).value_or(engine::Locator{holder}));
}

engine::RowCounts TableTarget::write(const engine::Delta &change) const {
    if (!compiled_.definition.partition_width || change.size() == 0)
        return change.size() == 0 ? engine::RowCounts() : write_to(table(), change);

    Router router(compiled_.definition, compiled_.own_file);
    pg::Vector<Oid> partitions;
    pg::Vector<engine::Delta *> parts;
    MemoryContext context = CurrentMemoryContext;
    change.each([&](engine::Row row, int64 weight) {
        Oid partition = router.partition_for(row);
        if (!partitions.contains(partition))
            pg::in_context(context, [&] {
                partitions.push_back(partition);
                parts.push_back(engine::Delta::create(change.shape(), change.pool()));
            });
        parts[partitions.index_of(partition)]->add(row, weight);
    });
    pg::see_own_writes();
    engine::RowCounts counts;
    for (int i = 0; i < parts.size(); i++) {
        parts[i]->finish();
        counts += write_to(partitions[i], *parts[i]);
        parts[i]->release();
    }
    return counts;
}

} // namespace

const engine::Target *make_target(Compiled &compiled) {
    return compiled.horizon || compiled.definition.partition_width ? pg::make<TableTarget>(compiled) : nullptr;
}

Query *rows_where(Oid table, List *conditions) {
    Query *query = engine::table_query(table);
    query->jointree->quals = plan::substitute(pg::all_of(conditions), pg::outputs_of(query));
    return query;
}

void scan_range(const Compiled &compiled, const plan::Range &range, engine::RowSink sink) {
    const Horizon &horizon = *compiled.horizon;
    engine::run_whole(rows_where(compiled.definition.table, horizon.scale().conditions(horizon.key, range)), false,
                      sink);
}

bool is_empty(Oid table, Node *condition) {
    Query *query = rows_where(table, condition ? list_make1(condition) : NIL);
    query->limitCount = pg::int8_const(1);
    query->limitOption = LIMIT_OPTION_COUNT;
    bool has_row = false;
    engine::run_whole(query, false, [&](engine::Row) { has_row = true; });
    return !has_row;
}

void index_for_ranges(const Compiled &compiled) {
    Oid table = compiled.definition.table;
    const Var *column =
        compiled.horizon ? plan::rising_column(eval_const_expressions(nullptr, compiled.horizon->key)) : nullptr;
    if (column == nullptr)
        return;
    auto leads_with_it = [&](Oid index) {
        HeapTuple row = SearchSysCacheCopy1(INDEXRELID, index);
        const auto &form = pg::form_of<FormData_pg_index>(row);
        return form.indisvalid && form.indkey.values[0] == pg::live_columns(table)[column->varattno - 1]->attnum &&
               heap_attisnull(row, Anum_pg_index_indpred, nullptr);
    };
    if (std::ranges::none_of(pg::indexes_of(table), leads_with_it))
        pg::run_as_extension_owner([&] {
            pg::run_sql("CREATE INDEX ON %s (%s)", pg::qualified_name(table),
                        engine::column_list(table, {column->varattno - 1}));
        });
}

} // namespace trickle::table
