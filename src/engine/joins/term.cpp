// The snapshot shows only new states. An old one is the new one with its delta subtracted, except for a lookup,
// whose old match is the row that the delta removes; failing that, none if the delta adds one; else the new match. A
// stage of one row has its old row in its delta.
//
// In a preview, a stage's table still has its old state, and the new one is made from that in the same way.
#include "engine/joins/term.hpp"

#include "plan/stages/block.hpp"
#include "plan/stages/native.hpp"
#include "plan/stages/calls.hpp"

namespace trickle::engine {

namespace {

Node *negated(Node *weight) {
    return pg::call(F_INT8UM, INT8OID, list_make1(weight));
}

void add_table(Query *query, const DeltaInput &input) {
    pg::add_table_entry(query, input.table, AccessShareLock)->inh = input.with_children;
}

/// The one that its table does not have.
RangeTblEntry *other_state(const Bindings &bindings, int index) {
    const DeltaInput &input = bindings.inputs[index];
    Query *now = pg::make_select(), *undo = pg::make_select();
    add_table(now, input);
    pg::list_last_entry(now);
    pg::add_from(undo, delta_entry(bindings.inputs, index));
    pg::add_output(now, pg::int8_const(1));
    pg::add_output(undo, input.is_behind() ? weight_type.var(1, 1) : negated(weight_type.var(1, 1)));
    for (int i = 0; i < input.columns.size(); i++) {
        pg::ColumnType type = input.delta->shape().type(i);
        pg::add_output(now, type.var(1, input.columns[i]));
        pg::add_output(undo, type.var(1, i + 2));
    }
    RangeTblEntry *entry = pg::subquery_entry(pg::union_all({now, undo}));
    mark_as_old_state(entry, index);
    return entry;
}

RangeTblEntry *bare_entry(RTEKind kind) {
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->rtekind = kind;
    entry->eref = makeAlias("term", NIL);
    return entry;
}

class Term {
  public:
    Term(const plan::Block &block, const Bindings &bindings, const Form *forms)
        : block_(block), bindings_(bindings), forms_(forms) {}
    Query *render();

  private:
    /// A range table entry that holds an input's rows.
    struct Place {
        int entry = 0;
        /// Its columns are the weight, then those of the input's delta.
        bool is_weighted = false;
        /// The outer join that can make it null.
        int join = 0;

        Node *var(pg::ColumnType type, int number) const {
            Node *result = type.var(entry, number);
            if (join)
                pg::mark_nullable(castNode(Var, result), join);
            return result;
        }
    };
    struct Places {
        Place main, removed = {}, added = {};
    };

    Node *column(const Place &place, const Var *var) const;
    static Node *weight(const Place &place) { return place.var(weight_type, 1); }
    Node *value(const Var *var) const;
    /// With `own`, the input being added is read from there.
    Node *convert(Node *expression, const Place *own = nullptr) const;

    /// Old for an input whose table lacks its changes, else New.
    Form stored_form(const plan::Input &input, Form wanted) const;
    Place append(RangeTblEntry *entry, bool is_weighted);
    Place left_join(Place place, const plan::Input &input, Node *weight_wanted);
    void add_lookup(const plan::Input &input, Form form);
    void add_input(const plan::Input &input, Form form);
    void multiply(Node *factor) {
        weight_ = weight_ ? pg::call(F_INT8MUL, INT8OID, list_make2(weight_, factor)) : factor;
    }

    const plan::Block &block_;
    const Bindings &bindings_;
    const Form *forms_;
    Query *query_ = pg::make_select();
    pg::Vector<Places> places_;
    List *conditions_ = NIL;
    Node *weight_ = nullptr;
};

Node *Term::column(const Place &place, const Var *var) const {
    int number =
        place.is_weighted ? bindings_.of(block_.input_of(var)).columns.index_of(var->varattno) + 2 : var->varattno;
    return place.var({var->vartype, var->vartypmod, var->varcollid}, number);
}

Node *Term::value(const Var *var) const {
    const Places &places = places_[var->varno - 1];
    if (forms_[var->varno - 1] == Form::Padding)
        return pg::node(makeNullConst(var->vartype, var->vartypmod, var->varcollid));
    if (places.removed.entry == 0)
        return column(places.main, var);
    return pg::when(pg::null_test(weight(places.removed), IS_NOT_NULL), column(places.removed, var),
                    pg::when(pg::null_test(weight(places.added), IS_NULL), column(places.main, var)));
}

Node *Term::convert(Node *expression, const Place *own) const {
    return pg::rewrite(expression, [&](Node *node) -> Node * {
        if (!IsA(node, Var))
            return nullptr;
        const Var *var = castNode(Var, node);
        return own && var->varno > places_.size() ? column(*own, var) : value(var);
    });
}

Form Term::stored_form(const plan::Input &input, Form wanted) const {
    if (bindings_.index_of(input) < 0 || !bindings_.of(input).is_behind())
        return Form::New;
    if (bindings_.of(input).applied == DeltaInput::Applied::Some && (wanted == Form::New || wanted == Form::Old))
        ereport(ERROR, errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("an input has only some of its changes"));
    return Form::Old;
}

Term::Place Term::append(RangeTblEntry *entry, bool is_weighted) {
    if (entry)
        query_->rtable = lappend(query_->rtable, entry);
    return {list_length(query_->rtable), is_weighted};
}

/// Joins the place to all of FROM so far.
Term::Place Term::left_join(Place place, const plan::Input &input, Node *weight_wanted) {
    List *match = castNode(List, convert(pg::node(input.match), &place));
    if (weight_wanted)
        match =
            lappend(match, pg::compare(pg::default_clause(INT8OID)->eqop, weight(place), weight_wanted, InvalidOid));
    if (query_->jointree->fromlist == NIL)
        pg::add_from(query_, bare_entry(RTE_RESULT));
    JoinExpr *join = makeNode(JoinExpr);
    RangeTblRef *right = makeNode(RangeTblRef);
    right->rtindex = place.entry;
    join->larg = pg::node(query_->jointree);
    join->rarg = pg::node(right);
    join->quals = pg::all_of(match);
    join->rtindex = place.join = append(bare_entry(RTE_JOIN), false).entry;
    join->jointype = rt_fetch(join->rtindex, query_->rtable)->jointype = JOIN_LEFT;
    query_->jointree = makeFromExpr(list_make1(join), nullptr);
    return place;
}

void Term::add_lookup(const plan::Input &input, Form form) {
    int index = bindings_.index_of(input);
    auto delta = [&] { return append(delta_entry(bindings_.inputs, index), true); };
    Places places;
    if (form == Form::New || form == Form::Old) {
        add_table(query_, bindings_.inputs[index]);
        places.main = left_join(append(nullptr, false), input, nullptr);
    } else {
        places.main = delta();
        pg::list_last_entry(query_);
        conditions_ = list_concat(conditions_, castNode(List, convert(pg::node(input.match), &places.main)));
        multiply(form == Form::Padding ? negated(weight(places.main)) : weight(places.main));
    }
    if ((form == Form::Old || form == Form::New) && form != stored_form(input, form)) {
        int sign = form == Form::Old ? 1 : -1;
        places.removed = left_join(delta(), input, pg::int8_const(-sign));
        places.added = left_join(delta(), input, pg::int8_const(sign));
    }
    // Where one match replaces another there never was a row of nulls.
    if (form == Form::Padding)
        conditions_ = lappend(conditions_,
                              pg::null_test(weight(left_join(delta(), input, negated(weight(places.main)))), IS_NULL));
    places_.push_back(places);
}

void Term::add_input(const plan::Input &input, Form form) {
    int index = bindings_.index_of(input);
    RangeTblEntry *entry = nullptr;
    bool is_stored = form == stored_form(input, form);
    bool is_in_delta = !is_stored && form != Form::Change && input.has_one_row();
    if (input.kind == plan::Input::Kind::Function) {
        entry = pg::copy(plan::convert_input(input, [&](Node *expression) { return convert(expression); }).function);
        query_->hasSubLinks |= checkExprHasSubLink(pg::node(plan::expressions_of(input)));
    } else if (input.kind == plan::Input::Kind::Sets) {
        Query *sets = pg::make_select();
        for (Node *set : pg::each<Node>(input.sets))
            pg::add_output(sets, pg::copy(convert(set)));
        IncrementVarSublevelsUp(pg::node(sets->targetList), 1, 0);
        sets->hasTargetSRFs = true;
        sets->hasSubLinks = checkExprHasSubLink(pg::node(input.sets));
        entry = pg::subquery_entry(sets);
        entry->lateral = true;
    } else if (input.kind == plan::Input::Kind::Subquery) {
        entry = pg::subquery_entry(plan::with_arguments(input.subquery, castNode(List, convert(pg::node(input.sets)))));
        entry->lateral = true;
    } else if (is_stored) {
        add_table(query_, bindings_.inputs[index]);
    } else {
        entry =
            form != Form::Change && !is_in_delta ? other_state(bindings_, index) : delta_entry(bindings_.inputs, index);
    }
    Place place = places_.push_back({append(entry, !is_stored)}).main;
    pg::list_last_entry(query_);
    if (is_in_delta)
        conditions_ = lappend(conditions_, form == Form::Old ? plan::less_than(weight(place), pg::int8_const(0))
                                                             : plan::less_than(pg::int8_const(0), weight(place)));
    else if (place.is_weighted)
        multiply(weight(place));
}

Query *Term::render() {
    for (int i = 0; i < block_.inputs.size(); i++)
        if (block_.inputs[i].is_lookup)
            add_lookup(block_.inputs[i], forms_[i]);
        else
            add_input(block_.inputs[i], forms_[i]);
    pg::add_output(query_, weight_ ? weight_ : pg::int8_const(1));
    for (Node *output : pg::each<Node>(block_.outputs))
        pg::add_output(query_, convert(output));
    conditions_ = list_concat(conditions_, castNode(List, convert(pg::node(block_.conditions))));
    query_->jointree->quals = conditions_ ? pg::all_of(conditions_) : nullptr;
    query_->hasSubLinks |= checkExprHasSubLink(pg::node(list_make2(query_->targetList, query_->jointree)));
    return query_;
}

} // namespace

Query *render_term(const plan::Block &block, const Bindings &bindings, const Form *forms) {
    return Term(block, bindings, forms).render();
}

} // namespace trickle::engine
