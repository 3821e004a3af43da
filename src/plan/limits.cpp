#include "plan/limits.hpp"

#include "pg/trees/expressions.hpp"

namespace trickle::plan {

namespace {

constexpr int max_view_uses = 5000;
constexpr int max_repeated_view_nodes = 1'000'000;
constexpr int max_merged_branches = 500;

class ViewExpansion {
  public:
    struct Size {
        int64 uses = 0;
        int64 nodes = 0;
    };

    Size of_query(const Query *query) {
        check_stack_depth();
        Size size;
        pg::each_node(query, [&](Node *node, int) {
            size.nodes++;
            distinct_nodes_++;
            const auto *entry = reinterpret_cast<RangeTblEntry *>(node);
            if (!IsA(node, RangeTblEntry) || entry->rtekind != RTE_RELATION || entry->relkind != RELKIND_VIEW ||
                !entry->inFromCl)
                return;
            Size view = of_view(entry->relid);
            check_limit(size.uses += view.uses + 1, max_view_uses, "uses of views");
            check_limit((size.nodes += view.nodes) - distinct_nodes_, max_repeated_view_nodes,
                        "operations in the repeated uses of views");
        });
        return size;
    }

  private:
    /// A view that reaches itself counts as empty there, and is left for the server to refuse.
    Size of_view(Oid oid) {
        int index = views_.intern(oid);
        if (index == sizes_.size()) {
            sizes_.push_back({});
            Relation view = relation_open(oid, AccessShareLock);
            Query *query = view->rd_rel->relkind == RELKIND_VIEW ? pg::copy(get_view_query(view)) : nullptr;
            relation_close(view, NoLock);
            Size size = of_query(query);
            sizes_[index] = size;
        }
        return sizes_[index];
    }

    pg::Vector<Oid> views_;
    pg::Vector<Size> sizes_;
    int64 distinct_nodes_ = 0;
};

} // namespace

void check_limit(int64 count, int limit, const char *what) {
    if (count > limit)
        ereport(ERROR, errcode(ERRCODE_STATEMENT_TOO_COMPLEX), errmsg("query is too complex to be maintained"),
                errdetail("It needs more than %d %s.", limit, what),
                errhint("Split it into stream tables that build on each other."));
}

void check_view_expansion(const Query *analyzed) {
    ViewExpansion().of_query(analyzed);
}

void fence_many_branches(Query *query) {
    pg::Vector<Query *> branches;
    pg::each_node(query, [&](Node *node, int) {
        const auto *parent = reinterpret_cast<Query *>(node);
        const auto *top = IsA(node, Query) ? reinterpret_cast<SetOperationStmt *>(parent->setOperations) : nullptr;
        for (RangeTblEntry *entry : pg::each<RangeTblEntry>(top && top->all ? parent->rtable : NIL))
            if (entry->rtekind == RTE_SUBQUERY && !entry->subquery->limitOffset)
                branches.push_back(entry->subquery);
    });
    for (Query *branch : branches.size() > max_merged_branches ? branches : pg::Vector<Query *>())
        branch->limitOffset = pg::int8_const(0);
}

} // namespace trickle::plan
