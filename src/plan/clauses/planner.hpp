// Turning a query tree into stages.
//
// Each query level yields blocks. Subqueries are merged into their parents, and joins are distributed over
// UNION ALL, so that each block is one flat join whose changed input can look up the others by index. What is
// not linear becomes a stage, which the blocks after it read. A correlated subquery yields blocks that still
// hold Vars of the enclosing query; a stage cannot, so decorrelate() first turns those into keys.
#pragma once

#include "plan/clauses/scope.hpp"

namespace trickle::plan {

/// The stage whose rows are those of the query, which has its views expanded and calls no volatile function.
Stage *root_stage(Query *query);

/// What the levels of one query share.
struct Planner {
    struct Planned {
        const void *origin;
        Linear rows;
        /// For a side of a join, the entries that the rows stand for.
        Scope::Bindings bindings = {};
    };

    /// The first thing found that has no incremental form. Planning goes on, with any well-typed stand-in, and
    /// the nearest level that refers to nothing outside itself becomes a recompute stage.
    const char *obstacle = nullptr;
    /// Subqueries that refer to no enclosing row, so that each is planned once.
    pg::Vector<Planned> planned = {};
    /// Subqueries whose parents read the columns that they sort by.
    pg::Vector<const Query *> ordered = {};
    /// CTEs that refer to an enclosing row, and so are planned anew where each use is.
    pg::Vector<const CommonTableExpr *> correlated = {};
    /// A stage for each expression of the time.
    List *clock_expressions = NIL;
    pg::Vector<Stage *> clocks = {};
    int last_entry = first_added_entry;
    int stage_count = 0;
    int block_count = 0;
    /// What the context held at the start, and a share in proportion to the query.
    Size memory_uncounted = 0;

    /// Raises if planning has taken too much, whatever the shape of the query that made it so.
    void check_memory() const;

    const Planned *find(const void *origin) const {
        const Planned *found = std::ranges::find(planned, origin, &Planned::origin);
        return found == planned.end() ? nullptr : found;
    }
};

/// One query level, or the far side of one of its outer joins, while it is being planned.
struct Frame {
    Planner &planner;
    /// As it is when this level's rows are joined to it.
    const Frame *parent;
    Query *query;
    bool is_side = false;
    Scopes scopes = {Scope(is_side)};
    int depth = parent ? parent->depth + 1 : 0;

    void give_up(const char *obstacle) const;
    /// Counts it against the limit on stages.
    Stage *add_stage(Stage::Kind kind, const Linear &input, pg::Vector<pg::ColumnType> columns) const;

    /// Raises if a scope is past the limit on inputs.
    void check_width() const;

    /// Joins the rows of a subquery to the scopes, as these entries.
    void join(const Linear &rows, const Scope::Bindings &bindings);
    /// The same as an entry of its own. Returns Vars for its columns.
    List *join(const Linear &rows);
    /// Replaces the scopes by one entry with rows that are at this level. Returns Vars for its columns.
    List *restart_with(const Linear &rows, int entry);
    int new_entry() const { return ++planner.last_entry; }
};

// planner.cpp

/// The rows of a subquery: one output for each entry of its select list. Those that are there only to sort by
/// are null unless its parent reads them.
Linear plan_subquery(const Frame &parent, Query *query);
/// A stage that holds the rows as they are.
Linear store(const Frame &frame, const Linear &rows);
/// False within a recursive term, and for correlated rows, which would need a domain that is better made later.
bool can_be_stored(const Linear &rows);
/// Whether the rows read one table so often, or so many stages, that a chain of uses of them would keep growing.
bool is_too_wide_to_repeat(const Linear &rows);
/// The nodes in the largest output. A whole row is made of the others, and does not count.
int largest_output(const Linear &rows);
/// The stages that the rows come from, at any distance.
pg::Vector<const Stage *> stages_behind(const Linear &rows);

// select.cpp, windows.cpp, sets.cpp, from.cpp, recursion.cpp

Linear plan_select(Frame &frame);
/// Joins the set-returning expressions among these to the scopes, and returns the list with Vars in their place.
List *plan_set_returning(Frame &frame, List *targets);
/// The clauses, referring to places in the select list instead of to sort-group references.
List *by_position(const Query *query, List *clauses);
/// Replaces the scopes by rows that also have the values of the window functions, and rewrites the targets to read
/// those.
List *plan_windows(Frame &frame, List *targets);
Linear plan_set_operation(Frame &frame, Node *operation);
/// One side of a set operation, cast to its types.
Linear plan_arm(Frame &frame, const SetOperationStmt *operation, Node *arm);
void join_from_item(Frame &frame, Node *item);
Linear plan_cte(const Frame &frame, const RangeTblEntry *reference);
/// The CTE's query, as a subquery in the place of this reference.
Query *inlined_cte(const Frame &frame, const RangeTblEntry *reference);

// sublinks.cpp

/// Joins to the scopes the subqueries and clocks in an expression, and returns it with Vars in their place.
Node *lift(Frame &frame, Node *expression);
void add_where(Frame &frame, Node *condition);

} // namespace trickle::plan
