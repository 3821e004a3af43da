#include "plan/advice.hpp"

#include "pg/values/values.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/rewrites/ranges.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/fold.hpp"
#include "pg/catalog/catalog.hpp"

namespace trickle::plan {

namespace {

class Adviser {
  public:
    void add_joins(const Block &block, int input);
    /// An index that has the rows of each group in the order of a value. The block returns the keys, then that.
    void add_ordered(const Block &block, int keys);
    void add_stage(const Stage &stage);

    pg::Vector<const char *> statements;

  private:
    void add(Oid table, const pg::Vector<int> &columns, Oid method = BTREE_AM_OID);
    void add_distance(const Nearest &nearest);
};

/// The column of a table that the output is, if any.
const Var *table_column(const Block &block, int output) {
    const auto *var = reinterpret_cast<Var *>(pg::strip_relabels(pg::nth(block.outputs, output)));
    return IsA(var, Var) && block.input_of(var).kind == Input::Kind::Table ? var : nullptr;
}

template <class Serves>
bool has_index(Oid table, Serves serves) {
    bool found = false;
    each_whole_index(table, [&](Relation, Relation index) {
        found |= serves(std::span<const int16>(&index->rd_index->indkey.values[0], index->rd_index->indnkeyatts),
                        index->rd_rel->relam);
    });
    return found;
}

void Adviser::add(Oid table, const pg::Vector<int> &columns, Oid method) {
    if (get_rel_namespace(table) == pg::store_schema_oid())
        return;
    auto name = [&](int column) {
        return quote_identifier(get_attname(table, static_cast<AttrNumber>(column), false));
    };
    const char *statement = psprintf("CREATE INDEX ON %s %s(%s);", pg::qualified_name(table),
                                     method == GIST_AM_OID ? "USING gist " : "", pg::joined(columns, name));
    if (std::ranges::none_of(statements, [&](const char *other) { return strcmp(other, statement) == 0; }))
        statements.push_back(statement);
}

void Adviser::add_joins(const Block &block, int input) {
    if (block.inputs[input].kind != Input::Kind::Table)
        return;
    Oid table = block.inputs[input].table;
    for (const Bitmapset *columns : lookup_columns(block, input))
        if (!has_index_on(table, columns))
            add(table, pg::members(columns));
    pg::Vector<RangeUse> uses = range_uses(block, input);
    const RangeUse *wanted =
        std::ranges::find_if(uses, [](const RangeUse &use) { return IsA(use.value, Var) && OidIsValid(use.method); });
    if (wanted != uses.end() && std::ranges::none_of(uses, [&](const RangeUse &use) { return is_served(use, table); }))
        add(table, {castNode(Var, wanted->value)->varattno}, wanted->method);
}

void Adviser::add_ordered(const Block &block, int keys) {
    const Var *last = table_column(block, keys);
    for (int input = 0; input < block.inputs.size(); input++) {
        pg::Vector<int> columns;
        for (int key = 0; key < keys; key++)
            if (const Var *var = table_column(block, key); var && var->varno == input + 1)
                columns.intern(var->varattno);
        Bitmapset *grouped = pg::set_of(columns);
        bool has_value =
            last && last->varno == input + 1 && columns.size() == keys && !columns.contains(last->varattno);
        if (has_value)
            columns.push_back(last->varattno);
        auto serves = [&](std::span<const int16> own, Oid) {
            auto is_grouped = [&](int column) { return bms_is_member(column, grouped); };
            return has_value ? std::cmp_greater(own.size(), keys) && own[keys] == last->varattno &&
                                   std::ranges::all_of(own.first(keys), is_grouped)
                             : is_grouped(own[0]);
        };
        if (!columns.empty() && !has_index(block.inputs[input].table, serves))
            add(block.inputs[input].table, columns);
    }
}

void Adviser::add_distance(const Nearest &nearest) {
    const Var *point = table_column(nearest.probes[0], 0);
    Oid table = point ? nearest.probes[0].input_of(point).table : InvalidOid;
    auto serves = [&](std::span<const int16> own, Oid method) {
        return method != BTREE_AM_OID && std::ranges::count(own, point->varattno) > 0;
    };
    if (point && OidIsValid(get_op_opfamily_sortfamily(nearest.distance, gist_family(point->vartype))) &&
        !has_index(table, serves))
        add(table, {point->varattno}, GIST_AM_OID);
}

void Adviser::add_stage(const Stage &stage) {
    const Nearest &nearest = stage.nearest;
    bool is_searched = nearest.search != Nearest::Search::Join;
    for (const Block *block : stage.blocks())
        if (!is_searched || block != stage.input.begin())
            for (int input = stage.kind == Stage::Kind::Nearest && block == stage.input.begin();
                 input < block->inputs.size(); input++)
                add_joins(*block, input);
    if (nearest.search == Nearest::Search::AsOf)
        add_ordered(nearest.probes[0], stage.ordering.keys);
    if (nearest.search == Nearest::Search::Distance)
        add_distance(nearest);
    for (const Accumulator &accumulator : stage.fold.accumulators)
        for (const Block &block : accumulator.is_extreme() ? stage.input : Linear())
            add_ordered(values_of(block, stage.fold.keys.size(), accumulator.argument), stage.fold.keys.size());
}

} // namespace

pg::Vector<const char *> advised_indexes(const Circuit &circuit) {
    Adviser adviser;
    for (const Stage *stage : circuit.stages)
        adviser.add_stage(*stage);
    return adviser.statements;
}

bool has_index_on(Oid table, const Bitmapset *columns) {
    return has_index(table, [&](std::span<const int16> own, Oid) { return bms_is_member(own[0], columns); });
}

bool is_reached_by_index(const Block &block, int input) {
    const Input &read = block.inputs[input];
    return !lookup_columns(block, input).empty() ||
           std::ranges::any_of(range_uses(block, input), [&](const RangeUse &use) {
               return read.stage ? use.can_index_stage()
                                 : (IsA(use.value, Var) && OidIsValid(use.method)) || is_served(use, read.table);
           });
}

} // namespace trickle::plan
