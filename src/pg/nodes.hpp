// Typed access to the server's lists, sets and expression trees.
#pragma once

#include "pg/memory.hpp"

namespace trickle::pg {

/// The pointers in a List, for a range-based for.
template <class T>
std::span<T *> each(const List *list) {
    static_assert(sizeof(ListCell) == sizeof(void *));
    return {list ? reinterpret_cast<T **>(list->elements) : nullptr, static_cast<std::size_t>(list_length(list))};
}

inline Vector<Oid> oids(const List *list) {
    Vector<Oid> found;
    for (int i = 0; i < list_length(list); i++)
        found.push_back(list_nth_oid(list, i));
    return found;
}

inline Vector<int> members(const Bitmapset *set) {
    Vector<int> found;
    for (int member = -1; (member = bms_next_member(set, member)) >= 0;)
        found.push_back(member);
    return found;
}

template <class T>
Node *node(T *value) {
    return reinterpret_cast<Node *>(value);
}

template <class T>
Expr *expr(T *value) {
    return reinterpret_cast<Expr *>(value);
}

template <class T>
T *copy(const T *tree) {
    return static_cast<T *>(copyObjectImpl(tree));
}

/// Calls `visit(node, depth)` on each node of a tree, subqueries and range table entries included, until it
/// returns true. `depth` counts the queries around the node.
template <class Visit>
bool any_node(const void *tree, Visit visit) {
    struct Walk {
        Visit &visit;
        int depth;
        static bool step(Node *node, Walk *walk) {
            if (node == nullptr)
                return false;
            CHECK_FOR_INTERRUPTS();
            if (walk->visit(node, walk->depth))
                return true;
            auto callback = reinterpret_cast<WalkerCallback>(reinterpret_cast<void (*)()>(step));
            if (IsA(node, RangeTblEntry))
                return false;
            if (!IsA(node, Query))
                return expression_tree_walker(node, callback, walk);
            walk->depth++;
            bool found = query_tree_walker(castNode(Query, node), callback, walk, QTW_EXAMINE_RTES_BEFORE);
            walk->depth--;
            return found;
        }
    } walk{visit, 0};
    return Walk::step(static_cast<Node *>(const_cast<void *>(tree)), &walk);
}

template <class Visit>
void each_node(const void *tree, Visit visit) {
    any_node(tree, [&](Node *node, int depth) {
        visit(node, depth);
        return false;
    });
}

/// Copies an expression, but where `replace(node)` returns a node, puts that in its place. Subqueries are shared.
template <class T, class Replace>
T *rewrite(T *tree, Replace replace) {
    struct Mutate {
        static Node *step(Node *node, Replace *replace) {
            if (node == nullptr)
                return nullptr;
            CHECK_FOR_INTERRUPTS();
            if (Node *replacement = (*replace)(node))
                return replacement;
            auto callback = reinterpret_cast<MutatorCallback>(reinterpret_cast<void (*)()>(step));
            return expression_tree_mutator(node, callback, replace);
        }
    };
    return reinterpret_cast<T *>(Mutate::step(node(tree), &replace));
}

struct ColumnType {
    Oid type;
    int32 typmod = -1;
    Oid collation = InvalidOid;

    static ColumnType of(const Node *expression) {
        return {exprType(expression), exprTypmod(expression), exprCollation(expression)};
    }
    static ColumnType of(const FormData_pg_attribute *column) {
        return {column->atttypid, column->atttypmod, column->attcollation};
    }
    Node *var(int entry, int column) const {
        return node(makeVar(entry, static_cast<AttrNumber>(column), type, typmod, collation, 0));
    }
    Node *null() const { return node(makeNullConst(type, typmod, collation)); }
    bool operator==(const ColumnType &) const = default;
};

inline Vector<ColumnType> types_of(const List *expressions) {
    Vector<ColumnType> types;
    for (Node *expression : each<Node>(expressions))
        types.push_back(ColumnType::of(expression));
    return types;
}

inline Node *int8_const(int64 value) {
    return node(makeConst(INT8OID, -1, InvalidOid, sizeof value, Int64GetDatum(value), false, FLOAT8PASSBYVAL));
}

inline Node *call(Oid function, Oid result_type, List *arguments) {
    return node(makeFuncExpr(function, result_type, arguments, InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL));
}

inline Node *null_test(Node *value, NullTestType kind) {
    NullTest *test = makeNode(NullTest);
    test->arg = expr(value);
    test->nulltesttype = kind;
    test->location = -1;
    return node(test);
}

/// Looks through casts that change no bytes.
inline Node *strip_relabels(Node *expression) {
    while (IsA(expression, RelabelType))
        expression = node(castNode(RelabelType, expression)->arg);
    return expression;
}

/// A SELECT with nothing in it yet.
inline Query *make_select() {
    Query *query = makeNode(Query);
    query->commandType = CMD_SELECT;
    query->canSetTag = true;
    query->jointree = makeFromExpr(NIL, nullptr);
    return query;
}

inline TargetEntry *add_output(Query *query, Node *expression) {
    auto number = static_cast<AttrNumber>(list_length(query->targetList) + 1);
    TargetEntry *entry = makeTargetEntry(expr(expression), number, psprintf("c%d", number), false);
    query->targetList = lappend(query->targetList, entry);
    return entry;
}

/// Adds a table that is locked, and whose privileges are checked, already.
inline RangeTblEntry *add_table_entry(Query *query, Oid table, LOCKMODE lock) {
    RangeTblEntry *entry = makeNode(RangeTblEntry);
    entry->rtekind = RTE_RELATION;
    entry->relid = table;
    entry->relkind = RELKIND_RELATION;
    entry->rellockmode = lock;
    entry->eref = makeAlias(get_rel_name(table), NIL);
    require_no_permission(query, entry);
    query->rtable = lappend(query->rtable, entry);
    return entry;
}

/// Adds the query's latest range table entry to its FROM list, and returns its index.
inline int list_last_entry(Query *query) {
    RangeTblRef *reference = makeNode(RangeTblRef);
    reference->rtindex = list_length(query->rtable);
    query->jointree->fromlist = lappend(query->jointree->fromlist, reference);
    return reference->rtindex;
}

/// The expressions that a query returns.
inline List *outputs_of(const Query *query) {
    List *outputs = NIL;
    for (TargetEntry *entry : each<TargetEntry>(query->targetList))
        if (!entry->resjunk)
            outputs = lappend(outputs, entry->expr);
    return outputs;
}

} // namespace trickle::pg
