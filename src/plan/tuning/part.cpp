#include "plan/tuning/part.hpp"

#include "plan/rewrites/prefilter.hpp"
#include "plan/stages/block.hpp"

namespace trickle::plan {

Bitmapset *inputs_read(const void *expression) {
    Bitmapset *inputs = nullptr;
    pg::each_node(expression, [&](Node *node, int) {
        if (IsA(node, Var))
            inputs = bms_add_member(inputs, castNode(Var, node)->varno);
    });
    return inputs;
}

Bitmapset *connected_inputs(const Block &block, int varno, const Bitmapset *among) {
    pg::Vector<Bitmapset *> ties;
    for (Node *condition : pg::each<Node>(block.conditions))
        ties.push_back(inputs_read(condition));
    for (int i = 0; i < block.inputs.size(); i++)
        ties.push_back(bms_add_member(inputs_read(expressions_of(block.inputs[i])), i + 1));
    Bitmapset *found = bms_make_singleton(varno);
    for (int before = 0; std::exchange(before, bms_num_members(found)) < bms_num_members(found);)
        for (const Bitmapset *tie : ties)
            if (bms_overlap(tie, found) && bms_is_subset(tie, among))
                found = bms_add_members(found, tie);
    return found;
}

Part::Part(const Block &whole, const Bitmapset *members) : whole_(whole), members_(bms_copy(members)) {
    // An input reads only those before it.
    for (int varno : pg::members(members))
        if (!bms_is_subset(inputs_read(expressions_of(whole.inputs[varno - 1])), members_))
            members_ = bms_del_member(members_, varno);
}

bool Part::covers(const void *expression) const {
    Bitmapset *read = inputs_read(expression);
    return !bms_is_empty(read) && bms_is_subset(read, members_);
}

Block Part::select(List *outputs) const {
    pg::Vector<int> varnos = pg::members(members_);
    Block block = {{}, NIL, outputs};
    for (int varno : varnos)
        block.inputs.push_back(whole_.inputs[varno - 1]);
    for (Node *condition : pg::each<Node>(whole_.conditions))
        if (covers(condition))
            block.conditions = lappend(block.conditions, condition);
        else
            for (int varno : is_orclause(condition) ? varnos : pg::Vector<int>())
                if (Node *implied = implied_for(condition, varno); implied && covers(implied))
                    block.conditions = add_conditions(block.conditions, implied);
    return replace_vars(block,
                        [&](const Var *var) { return moved(var, varnos.index_of(var->varno) + 1 - var->varno, 0); });
}

Block Part::rest() const {
    Block block = {whole_.inputs.copy(), NIL, list_copy(whole_.outputs)};
    for (int varno : pg::members(members_))
        block.inputs[varno - 1] = {.kind = Input::Kind::Stage};
    for (Node *condition : pg::each<Node>(whole_.conditions))
        if (!covers(condition))
            block.conditions = lappend(block.conditions, condition);
    return block;
}

Block Part::joined(const Block &rest, const Stage *stage) const {
    Block block = {{}, rest.conditions, rest.outputs};
    pg::Vector<int> varnos;
    for (int varno = 1; varno <= rest.inputs.size(); varno++) {
        bool is_first = varno == bms_next_member(members_, -1);
        if (is_first || !bms_is_member(varno, members_)) {
            varnos.push_back(is_first ? whole_.inputs.size() + 1 : varno);
            block.inputs.push_back(is_first ? scan_of(stage).inputs[0] : rest.inputs[varno - 1]);
        }
    }
    return replace_vars(block,
                        [&](const Var *var) { return moved(var, varnos.index_of(var->varno) + 1 - var->varno, 0); });
}

} // namespace trickle::plan
