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

/// 0, 1, and so on: all the columns of a row of this width.
inline Vector<int> first_numbers(int count) {
    return members(bms_add_range(nullptr, 0, count - 1));
}

inline Bitmapset *set_of(const Vector<int> &members) {
    Bitmapset *set = nullptr;
    for (int member : members)
        set = bms_add_member(set, member);
    return set;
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

/// Like rewrite(), but it copies subqueries too, and `replace(node, depth)` is told how many it is inside.
template <class T, class Replace>
T *rewrite_deep(T *tree, Replace replace) {
    struct Mutate {
        Replace &replace;
        int depth;
        static Node *step(Node *node, Mutate *mutate) {
            if (node == nullptr)
                return nullptr;
            CHECK_FOR_INTERRUPTS();
            if (Node *replacement = mutate->replace(node, mutate->depth))
                return replacement;
            auto callback = reinterpret_cast<MutatorCallback>(reinterpret_cast<void (*)()>(step));
            if (!IsA(node, Query))
                return expression_tree_mutator(node, callback, mutate);
            mutate->depth++;
            Query *copy = query_tree_mutator(castNode(Query, node), callback, mutate, 0);
            mutate->depth--;
            return pg::node(copy);
        }
    } mutate{replace, 0};
    return reinterpret_cast<T *>(Mutate::step(node(tree), &mutate));
}

/// An element of a list of expressions.
inline Node *nth(const List *list, int index) {
    return static_cast<Node *>(list_nth(list, index));
}

/// The index of an equal expression in the list, which is added if there is none.
inline int intern(List *&list, Node *expression) {
    for (int i = 0; i < list_length(list); i++)
        if (equal(nth(list, i), expression))
            return i;
    list = lappend(list, expression);
    return list_length(list) - 1;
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

/// Looks through casts that change no bytes.
inline Node *strip_relabels(Node *expression) {
    while (IsA(expression, RelabelType))
        expression = node(castNode(RelabelType, expression)->arg);
    return expression;
}

} // namespace trickle::pg
