// A changed row looks up its partners one input after another, and is dropped at the first that has none. So the
// input that keeps the fewest should be the cheapest to ask, and every input should have an index.
#include "plan/tuning/tuner.hpp"

#include "plan/advice.hpp"
#include "plan/rewrites/keys.hpp"
#include "plan/stages/block.hpp"
#include "plan/stages/fold.hpp"
#include "plan/rewrites/threshold.hpp"

namespace trickle::plan {

namespace {

/// The share of its rows that a selective table keeps.
constexpr double max_selectivity = 0.21;
/// Reading so few is no dearer than reading a stage.
constexpr int small_pages = 8;
/// A stored row costs about as much as scanning this many, and a stage as much as the other.
constexpr double scanned_per_stored = 200, scanned_per_stage = 5000;

bool is_joined_table(const Input &input) {
    return input.kind == Input::Kind::Table && !input.is_lookup;
}

/// The columns of an input that are equated with those of the others.
Bitmapset *columns_tied(const Block &block, int varno, const Bitmapset *others) {
    pg::Vector<Equality> ties = equalities(block.conditions);
    for (const Input &input : block.inputs)
        ties.append(equalities(input.match));
    Bitmapset *columns = nullptr;
    for (const Equality &tie : ties)
        if (tie.left->varno == varno && tie.right->varno != varno && bms_is_member(tie.right->varno, others))
            columns = bms_add_member(columns, tie.left->varattno);
    return columns;
}

/// The same, with those that are compared with a threshold.
Bitmapset *columns_looked_up(const Block &block, int varno, const Bitmapset *others) {
    Bitmapset *columns = columns_tied(block, varno, others);
    for (int other : pg::members(others))
        for (const Comparison &comparison : threshold_comparisons(block, other - 1).value_or(pg::Vector<Comparison>()))
            if (const Var *var = comparison.column(); var && var->varno == varno)
                columns = bms_add_member(columns, var->varattno);
    return columns;
}

bool is_found_by_key(const Block &block, int varno, const Bitmapset *from) {
    List *key = key_columns(block.inputs[varno - 1]);
    Bitmapset *tied = columns_tied(block, varno, from);
    return key &&
           std::ranges::all_of(pg::each<Var>(key), [&](const Var *var) { return bms_is_member(var->varattno, tied); });
}

/// A table, with those that it refers to by their keys and that can turn its rows down.
Bitmapset *with_its_filters(const Block &block, int varno, Bitmapset *&visited) {
    Bitmapset *members = bms_make_singleton(varno);
    visited = bms_add_member(visited, varno);
    for (int other = 1; other <= block.inputs.size(); other++)
        if (!bms_is_member(other, visited) && is_joined_table(block.inputs[other - 1]) &&
            is_found_by_key(block, other, bms_make_singleton(varno))) {
            Bitmapset *behind = with_its_filters(block, other, visited);
            if (Part(block, behind).select().conditions)
                members = bms_add_members(members, behind);
        }
    return members;
}

Part with_its_filters(const Block &block, int varno) {
    Bitmapset *visited = nullptr;
    return {block, with_its_filters(block, varno, visited)};
}

/// Has the block read the part from a stage, unless its columns cannot be stored.
template <class Pays>
bool store_part(Tuner &tuner, Block &block, const Part &part, const char *purpose, Pays pays) {
    List *read = NIL;
    pg::each_node(part.rest().expressions(), [&](Node *node, int) {
        if (IsA(node, Var) && part.touches(node))
            pg::intern(read, moved(castNode(Var, node), 0, 0));
    });
    if (read == NIL || !can_store(pg::types_of(read).span()) || !tuner.choose(pays))
        return false;
    Block rows = part.select(read);
    const Stage *stage = tuner.store(rows, purpose);
    Block rest = replace_vars(part.rest(), [&](const Var *var) -> Node * {
        if (!part.touches(var))
            return nullptr;
        int column = pg::intern(stage->input[0].outputs, pg::nth(rows.outputs, pg::intern(read, moved(var, 0, 0))));
        return part.column(stage->columns[column], column);
    });
    block = part.joined(rest, stage);
    return true;
}

Bitmapset *all_inputs(const Block &block) {
    return bms_add_range(nullptr, 1, block.inputs.size());
}

/// Whether the other inputs look it up. A table that refers to them instead is likely the one that is written to most.
bool is_dimension(const Tuner &tuner, const Block &block, int varno, const Part &part) {
    const Input &table = block.inputs[varno - 1];
    Bitmapset *others = bms_difference(all_inputs(block), part.members());
    bool has_larger = std::ranges::any_of(
        pg::members(others), [&](int other) { return tuner.pages(block.inputs[other - 1]) > tuner.pages(table); });
    if (is_found_by_key(block, varno, others))
        return has_larger || list_length(key_columns(table)) == 1;
    return !has_index_on(table.table, columns_tied(block, varno, others)) &&
           (has_larger || (bms_num_members(part.members()) == 1 && std::ranges::any_of(block.inputs, &Input::stage)));
}

bool store_selective_part(Tuner &tuner, Block &block) {
    pg::Vector<int> largest_first, sizes;
    for (int varno = 1; varno <= block.inputs.size(); varno++)
        if (sizes.push_back(is_joined_table(block.inputs[varno - 1])
                                ? bms_num_members(with_its_filters(block, varno).members())
                                : 0))
            largest_first.push_back(varno);
    std::ranges::sort(largest_first, {}, [&](int varno) { return std::pair(-sizes[varno - 1], varno); });
    return std::ranges::any_of(largest_first, [&](int varno) {
        const Input &table = block.inputs[varno - 1];
        Part part = with_its_filters(block, varno);
        Bitmapset *others = bms_difference(all_inputs(block), part.members());
        Bitmapset *tied = columns_tied(block, varno, others);
        return tied && part.select().conditions &&
               store_part(tuner, block, part, "the few rows that a join keeps", [&] {
                   return tuner.pages(table) >= small_pages && is_dimension(tuner, block, varno, part) &&
                          tuner.rows(part.select()) <= max_selectivity * tuner.rows(table);
               });
    });
}

/// Whether the changes of another table have to scan this one, and that costs more than keeping a copy would.
bool is_scanned(Tuner &tuner, const Block &block, int varno, const Part &part) {
    const Input &table = block.inputs[varno - 1];
    for (int other = 1; other <= block.inputs.size() && tuner.pages(table) >= small_pages; other++) {
        const Input &changed = block.inputs[other - 1];
        if (bms_is_member(other, part.members()) || (tuner.changes(changed) == 0 && !tuner.is_costly(changed)))
            continue;
        Bitmapset *tied =
            columns_looked_up(block, varno, connected_inputs(block, other, bms_del_member(all_inputs(block), varno)));
        if (tied && !has_index_on(table.table, tied) &&
            tuner.rows(table) >
                scanned_per_stage + (tuner.is_costly(changed) ? 0 : scanned_per_stored * tuner.changes(table))) {
            tuner.mark_costly(changed);
            return true;
        }
    }
    return false;
}

bool store_scanned_table(Tuner &tuner, Block &block) {
    for (int varno = 1; varno <= block.inputs.size(); varno++) {
        if (!is_joined_table(block.inputs[varno - 1]) || !columns_looked_up(block, varno, all_inputs(block)))
            continue;
        const char *purpose = "an index that the table lacks";
        // With its filters it is smaller, but a change of one of those has to find it.
        Part filtered = with_its_filters(block, varno), alone(block, bms_make_singleton(varno));
        if ((bms_num_members(filtered.members()) > 1 &&
             store_part(tuner, block, filtered, purpose, [&] { return is_scanned(tuner, block, varno, filtered); })) ||
            store_part(tuner, block, alone, purpose, [&] { return is_scanned(tuner, block, varno, alone); }))
            return true;
    }
    return false;
}

/// Whether an index finds the rows of a fold that have a value of this key.
bool is_indexed(const Stage &fold, int key) {
    return std::ranges::all_of(fold.input, [&](const Block &block) {
        const auto *var = static_cast<Var *>(list_nth(block.outputs, key));
        return IsA(var, Var) && (block.input_of(var).stage ||
                                 (is_joined_table(block.input_of(var)) &&
                                  has_index_on(block.input_of(var).table, bms_make_singleton(var->varattno))));
    });
}

} // namespace

void reduce_by_partner(Tuner &tuner, Stage &fold) {
    pg::Vector<Reader> readers = tunable_readers(tuner.circuit, fold);
    if (fold.kind != Stage::Kind::Fold || readers.size() != 1)
        return;
    const Block &reader = *readers[0].block;
    for (int key = 0; key < fold.fold.keys.size(); key++)
        for (const Twin &twin : twins_of(reader, readers[0].input, key + 1)) {
            const Input &table = reader.inputs[twin.varno - 1];
            if (!is_joined_table(table))
                continue;
            pg::ColumnType type = fold.columns[key];
            pg::ColumnType own = type;
            get_atttypetypmodcoll(table.table, static_cast<AttrNumber>(twin.number), &own.type, &own.typmod,
                                  &own.collation);
            Block partner = with_its_filters(reader, twin.varno).select(list_make1(own.var(twin.varno, twin.number)));
            if (partner.conditions == NIL || !tuner.choose([&] {
                    return is_indexed(fold, key) && is_found_by_key(reader, twin.varno, all_inputs(reader)) &&
                           tuner.rows(partner) <= max_selectivity * tuner.rows(table);
                }))
                continue;
            const Stage *keys =
                tuner.fold(partner, list_make1(own.var(1, 1)), {}, "the keys that a subquery is asked for");
            for (Block &block : fold.input) {
                block.inputs.push_back(scan_of(keys).inputs[0]);
                block.conditions = lappend(block.conditions,
                                           pg::compare(pg::default_clause(type.type)->eqop, pg::nth(block.outputs, key),
                                                       own.var(block.inputs.size(), 1), type.collation));
            }
            return;
        }
}

void store_partners(Tuner &tuner, Stage &stage) {
    for (Block &block : stage.input)
        while (store_selective_part(tuner, block) || store_scanned_table(tuner, block))
            CHECK_FOR_INTERRUPTS();
}

} // namespace trickle::plan
