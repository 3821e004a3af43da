// A set of columns is a key of a join if it pins down one row of every input: known values spread along
// equalities, and an input whose own key is known makes all its columns known.
#include "plan/rewrites/keys.hpp"

#include "plan/stages/block.hpp"
#include "plan/dependencies/relations.hpp"
#include "plan/stages/types.hpp"

namespace trickle::plan {

namespace {

struct UniqueColumns {
    Bitmapset *columns;
    bool is_primary_key;
};

/// Whether the index makes its columns unique, at every moment, under their types' own equality.
bool proves_uniqueness(Relation table, Relation index) {
    const FormData_pg_index *form = index->rd_index;
    if (!form->indisunique || !form->indimmediate || index->rd_rel->relam != BTREE_AM_OID)
        return false;
    for (int i = 0; i < form->indnkeyatts; i++) {
        AttrNumber number = form->indkey.values[i];
        if (number <= 0 || !pg::is_proven_not_null(table, number))
            return false;
        Form_pg_attribute column = TupleDescAttr(RelationGetDescr(table), number - 1);
        if (index->rd_indcollation[i] != column->attcollation ||
            index->rd_opfamily[i] != lookup_type_cache(column->atttypid, TYPECACHE_BTREE_OPFAMILY)->btree_opf)
            return false;
    }
    return true;
}

/// Whether it is a table whose constraints hold for all its rows. Those of a parent by inheritance do not.
bool has_constraints(const Input &input) {
    return input.kind == Input::Kind::Table &&
           (!input.with_children || get_rel_relkind(input.table) == RELKIND_PARTITIONED_TABLE);
}

struct KnownKey {
    const Stage *stage;
    std::optional<Key> key;
};
struct KnownKeys {
    /// Whether a key of groups leaves out the columns that follow from its others.
    bool is_smallest = false;
    /// Where stages are read more than once, the paths to one are exponential in number.
    pg::Vector<KnownKey> found = {};
};

/// It leaves `is_primary` false unless that is wanted.
std::optional<Key> prove_key(const Stage &stage, int first_column, KnownKeys &known, bool wants_primary);
/// Of the groups that the rows form by their first outputs.
Key key_of_groups(const Linear &rows, int count, KnownKeys &known);

std::optional<Key> key_of(const Stage &stage, KnownKeys &known) {
    check_stack_depth();
    if (stage.kind == Stage::Kind::Fold || stage.kind == Stage::Kind::Clock)
        return key_of_groups(stage.input, stage.fold.keys.size(), known);
    if (stage.kind == Stage::Kind::Nearest && stage.nearest.count == 1)
        return Key{stage.nearest.key_columns, false};
    if (stage.kind != Stage::Kind::Keyed)
        return prove_key(stage, 0, known, false);
    const Keyed &keyed = stage.keyed;
    if (keyed.query->hasAggs || (keyed.top && keyed.top->count <= 1 && !keyed.top->with_ties))
        return key_of_groups(stage.keyed_input().input, keyed.keys.size(), known);
    // Window functions add to the columns of their input. The first of those repeat later ones, as keys.
    return prove_key(stage.keyed_input(), keyed.keys.size(), known, false);
}

pg::Vector<UniqueColumns> unique_columns(const Input &input, KnownKeys &known) {
    const KnownKey *entry = std::ranges::find(known.found, input.stage, &KnownKey::stage);
    if (entry == known.found.end())
        entry = &known.found.push_back({input.stage, input.stage ? key_of(*input.stage, known) : std::nullopt});
    pg::Vector<UniqueColumns> found;
    if (std::optional<Key> key = entry->key) {
        UniqueColumns &unique = found.push_back({nullptr, false});
        for (int column : key->columns)
            unique.columns = bms_add_member(unique.columns, column + 1);
    }
    if (!has_constraints(input))
        return found;
    each_whole_index(input.table, [&](Relation table, Relation index) {
        if (!proves_uniqueness(table, index))
            return;
        UniqueColumns &unique = found.push_back({nullptr, index->rd_index->indisprimary});
        for (int i = 0; i < index->rd_index->indnkeyatts; i++)
            unique.columns = bms_add_member(unique.columns, index->rd_index->indkey.values[i]);
    });
    return found;
}

/// Whether all values of the column that the comparison finds equal to one value are the same key to an index.
bool pins_down(const OpExpr *comparison, const Var *column) {
    return pg::own_strategy(comparison->opno, column->vartype) == BTEqualStrategyNumber &&
           comparison->inputcollid == column->varcollid;
}

const Var *output_column(const Block &block, int output) {
    Node *value = pg::nth(block.outputs, output);
    return IsA(value, Var) ? castNode(Var, value) : nullptr;
}

class Prover {
  public:
    Prover(const Block &block, KnownKeys &known) : block_(block), is_smallest_(known.is_smallest) {
        for (const Input &input : block.inputs)
            unique_.push_back(unique_columns(input, known));
        // Not those by which lookups match, which do not hold for the rows that they pad.
        for (const Equality &equality : equalities(block.conditions))
            if (pins_down(equality.comparison, equality.right) && pins_down(equality.comparison, equality.left))
                links_.push_back(equality);
    }

    /// Whether rows that agree in the outputs agree in the other one. Without that, whether they are one row.
    bool determines(const pg::Vector<int> &outputs, const Var *other = nullptr) const {
        int count = block_.inputs.size();
        auto **known = pg::make_array<Bitmapset *>(count);
        bool *pinned = pg::make_array<bool>(count);
        auto knows = [&](const Var *var) {
            return pinned[var->varno - 1] || bms_is_member(var->varattno, known[var->varno - 1]);
        };
        auto learn = [&](const Var *var) {
            known[var->varno - 1] = bms_add_member(known[var->varno - 1], var->varattno);
        };
        for (int output : outputs)
            if (const Var *var = output_column(block_, output))
                learn(var);
        // A lookup adds no rows, but its columns are known only once all that it may match is.
        auto is_matched_alike = [&](int lookup) {
            bool is_alike = true;
            pg::each_node(pg::node(block_.inputs[lookup].match), [&](Node *node, int) {
                is_alike &= !IsA(node, Var) || castNode(Var, node)->varno == lookup + 1 ||
                            (castNode(Var, node)->varno <= count && pinned[castNode(Var, node)->varno - 1]);
            });
            return std::all_of(pinned, pinned + lookup, std::identity()) ||
                   (is_smallest_ && is_alike && block_.inputs[lookup].kind <= Input::Kind::Stage);
        };

        for (bool progress = true; std::exchange(progress, false);) {
            CHECK_FOR_INTERRUPTS();
            for (int i = 0; i < count; i++)
                if (!pinned[i] && (block_.inputs[i].is_lookup
                                       ? is_matched_alike(i)
                                       : std::ranges::any_of(unique_[i].span(), [&](const UniqueColumns &unique) {
                                             return bms_is_subset(unique.columns, known[i]);
                                         })))
                    progress = pinned[i] = true;
            for (const Equality &link : links_)
                if (knows(link.left) && !knows(link.right)) {
                    learn(link.right);
                    progress = true;
                }
        }
        return other ? knows(other) : std::all_of(pinned, pinned + count, std::identity());
    }

    /// Leaves out of the outputs each that `is_spare` finds the others to do without, the columns of primary keys last.
    template <class IsSpare>
    pg::Vector<int> reduce(pg::Vector<int> outputs, IsSpare is_spare) const {
        for (bool keeps_primary_keys : {true, false})
            for (int i = outputs.size() - 1; i >= 0; i--) {
                if (!output_column(block_, outputs[i]) ||
                    (keeps_primary_keys && are_indexed_together({outputs[i]}, true)))
                    continue;
                pg::Vector<int> fewer = outputs.copy();
                fewer.erase(i);
                if (is_spare(fewer, output_column(block_, outputs[i])))
                    outputs = fewer;
            }
        return outputs;
    }

    /// Whether the outputs are all in one unique index of a table, which shows that they fit in one.
    bool are_indexed_together(const pg::Vector<int> &outputs, bool primary_key_only) const {
        int varno = output_column(block_, outputs[0])->varno;
        Bitmapset *columns = nullptr;
        for (int output : outputs) {
            if (output_column(block_, output)->varno != varno)
                return false;
            columns = bms_add_member(columns, output_column(block_, output)->varattno);
        }
        const pg::Vector<UniqueColumns> &candidates = unique_[varno - 1];
        return block_.inputs[varno - 1].kind == Input::Kind::Table &&
               std::any_of(candidates.begin(), candidates.end(), [&](const UniqueColumns &unique) {
                   return (unique.is_primary_key || !primary_key_only) && bms_is_subset(columns, unique.columns);
               });
    }

  private:
    const Block &block_;
    bool is_smallest_;
    pg::Vector<pg::Vector<UniqueColumns>> unique_;
    pg::Vector<Equality> links_;
};

Key key_of_groups(const Linear &rows, int count, KnownKeys &known) {
    if (!known.is_smallest || count < 2 || rows.size() != 1)
        return {pg::first_numbers(count), false};
    Prover prover(rows[0], known);
    auto follows = [&](const pg::Vector<int> &others, const Var *column) {
        return !others.empty() && prover.determines(others, column);
    };
    return {prover.reduce(pg::first_numbers(count), follows), false};
}

bool can_be_primary(const Stage &stage, const Prover &prover, const pg::Vector<int> &columns) {
    int64 bytes = 0;
    for (int column : columns) {
        pg::ColumnType type = stage.columns[column];
        if (!plan::is_never_null(stage.input[0], column) || !OidIsValid(GetDefaultOpClass(type.type, BTREE_AM_OID)))
            return false;
        bytes += max_bytes_of(type);
    }
    return !columns.empty() && columns.size() <= INDEX_MAX_KEYS &&
           (bytes <= max_key_bytes || prover.are_indexed_together(columns, false));
}

struct StageColumn {
    const Stage *stage;
    int column;
    bool operator==(const StageColumn &) const = default;
};

/// One column that can be null settles the whole question, so those already seen need no second look.
bool is_never_null(const Block &block, int output, pg::Vector<StageColumn> &seen) {
    check_stack_depth();
    const Var *var = output_column(block, output);
    const Input *input = var && !block.input_of(var).is_lookup ? &block.input_of(var) : nullptr;
    if (input && has_constraints(*input)) {
        Relation table = table_open(input->table, AccessShareLock);
        bool not_null = pg::is_proven_not_null(table, var->varattno);
        table_close(table, NoLock);
        return not_null;
    }
    const Stage *stage = input ? input->stage : nullptr;
    if (int count = seen.size(); stage && seen.intern({stage, var->varattno}) < count)
        return true;
    if (stage && stage->kind == Stage::Kind::Keyed) {
        auto *shown = list_nth_node(TargetEntry, stage->keyed.query->targetList, var->varattno - 1)->expr;
        return IsA(shown, Var) && is_never_null(stage->input[0], castNode(Var, shown)->varattno - 1, seen);
    }
    if (stage == nullptr ||
        (stage->kind != Stage::Kind::Linear && var->varattno > std::max(stage->fold.keys.size(), stage->window.inputs)))
        return false;
    const Linear &grouped = stage->input;
    return std::all_of(grouped.begin(), grouped.end(),
                       [&](const Block &b) { return is_never_null(b, var->varattno - 1, seen); });
}

std::optional<Key> prove_key(const Stage &stage, int first_column, KnownKeys &known, bool wants_primary) {
    if ((stage.kind != Stage::Kind::Linear && stage.kind != Stage::Kind::Window) || stage.input.size() != 1)
        return std::nullopt;
    const Block &block = stage.input[0];
    Prover prover(block, known);
    pg::Vector<int> columns;
    for (int output = first_column; output < list_length(block.outputs); output++)
        if (output_column(block, output))
            columns.push_back(output);
    if (!prover.determines(columns))
        return std::nullopt;
    columns =
        prover.reduce(columns, [&](const pg::Vector<int> &others, const Var *) { return prover.determines(others); });
    return Key{columns, wants_primary && can_be_primary(stage, prover, columns)};
}

} // namespace

bool is_never_null(const Block &block, int output) {
    pg::Vector<StageColumn> seen;
    return is_never_null(block, output, seen);
}

List *key_columns(const Input &table) {
    KnownKeys known;
    pg::Vector<UniqueColumns> keys = unique_columns(table, known);
    const UniqueColumns *key = std::ranges::max_element(keys, {}, &UniqueColumns::is_primary_key);
    List *columns = NIL;
    for (int number : pg::members(keys.empty() ? nullptr : key->columns)) {
        pg::ColumnType type = {};
        get_atttypetypmodcoll(table.table, static_cast<AttrNumber>(number), &type.type, &type.typmod, &type.collation);
        columns = lappend(columns, type.var(1, number));
    }
    return columns;
}

Node *pinned_key_column(const Block &block) {
    Bitmapset *pinned = nullptr;
    const Var *any = nullptr;
    for (Node *condition : pg::each<Node>(block.conditions)) {
        List *sides = is_opclause(condition) ? castNode(OpExpr, condition)->args : NIL;
        for (int side = 0; list_length(sides) == 2 && side < 2; side++) {
            const auto *var = reinterpret_cast<Var *>(pg::strip_relabels(pg::nth(sides, side)));
            if (IsA(var, Var) && var->varlevelsup == 0 && !has_own_var(pg::nth(sides, 1 - side)) &&
                pins_down(castNode(OpExpr, condition), var)) {
                pinned = bms_add_member(pinned, var->varattno);
                any = var;
            }
        }
    }
    KnownKeys known;
    for (const UniqueColumns &unique : any ? unique_columns(block.inputs[0], known) : pg::Vector<UniqueColumns>())
        if (bms_is_subset(unique.columns, pinned))
            return moved(any, 0, 0);
    return nullptr;
}

std::optional<Key> infer_key(const Stage &stage, bool is_smallest) {
    KnownKeys known{is_smallest};
    return prove_key(stage, 0, known, true);
}

} // namespace trickle::plan
