// A join of k changed inputs has k terms, and each is one flat join, which the server searches in a time and memory
// that are exponential in k. Past a budget, a term is instead built from its smallest input, which mostly is its
// delta, by adding the cheapest neighbour each time.
#include "engine/joins/join_order.hpp"

extern "C" {
#include "optimizer/geqo.h"
#include "optimizer/joininfo.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
}

namespace trickle::engine {

namespace {

/// Pairs of relations for which a statement may have the server cost a join. Each takes about 3 kB.
constexpr int64 max_join_attempts = 20'000;
/// What a genetic search costs as much as, times the square of the relations.
constexpr int64 genetic_attempts = 25;
/// The most relations for which an exhaustive search is considered at all.
constexpr int max_searched_relations = 12;

join_search_hook_type next_join_search = nullptr;

/// Zero for a query that is not ours.
int terms_in_statement(const PlannerInfo *root) {
    for (const RangeTblEntry *entry : pg::each<RangeTblEntry>(root->parse->rtable))
        if (entry->rtekind != RTE_NAMEDTUPLESTORE && entry->enrtuples < 0)
            return static_cast<int>(-entry->enrtuples);
    return 0;
}

bool are_neighbours(PlannerInfo *root, RelOptInfo *a, RelOptInfo *b) {
    return have_relevant_joinclause(root, a, b) || have_join_order_restriction(root, a, b);
}

/// The ways to split a connected set of the relations into two that are connected.
int64 exhaustive_attempts(PlannerInfo *root, std::span<RelOptInfo *> relations) {
    int count = static_cast<int>(relations.size());
    unsigned all = (1U << count) - 1, neighbours[max_searched_relations] = {};
    for (int a = 0; a < count; a++) {
        for (int b = 0; b < count; b++)
            neighbours[a] |= a != b && are_neighbours(root, relations[a], relations[b]) ? 1U << b : 0;
        // One that no condition ties to another is tried with all of them.
        neighbours[a] = neighbours[a] ? neighbours[a] : all;
    }
    std::array<bool, 1 << max_searched_relations> is_connected = {};
    int64 attempts = 0;
    for (unsigned set = 1; set <= all; set++) {
        is_connected[set] = std::has_single_bit(set);
        for (int last = 0; last < count; last++)
            if (unsigned rest = set & ~(1U << last); rest != set && is_connected[rest] && (neighbours[last] & rest))
                is_connected[set] = true;
        for (unsigned part = is_connected[set] ? (set - 1) & set : 0; part > (set ^ part); part = (part - 1) & set)
            attempts += is_connected[part] && is_connected[set ^ part];
    }
    return attempts;
}

/// Whether the relation can come first, as it is neither looked up nor a function of others.
bool can_lead(const PlannerInfo *root, const RelOptInfo *relation) {
    return bms_is_empty(relation->lateral_relids) &&
           std::ranges::none_of(pg::each<SpecialJoinInfo>(root->join_info_list), [&](const SpecialJoinInfo *join) {
               return bms_overlap(join->syn_righthand, relation->relids);
           });
}

/// Joins one of the rest, and takes it from them. It compares up to `choices`. Null if none can be joined.
RelOptInfo *join_cheapest(PlannerInfo *root, RelOptInfo *joined, pg::Vector<RelOptInfo *> &rest, int64 choices) {
    RelOptInfo *best = nullptr;
    int taken = 0;
    for (bool needs_condition : {true, false}) {
        for (int i = 0; i < rest.size() && choices > 0; i++) {
            CHECK_FOR_INTERRUPTS();
            if (!bms_is_subset(rest[i]->lateral_relids, joined->relids) ||
                (needs_condition && !are_neighbours(root, joined, rest[i])))
                continue;
            RelOptInfo *join = make_join_rel(root, joined, rest[i]);
            if (join == nullptr || join->pathlist == NIL)
                continue;
            choices--;
            set_cheapest(join);
            if (!best || join->cheapest_total_path->total_cost < best->cheapest_total_path->total_cost) {
                best = join;
                taken = i;
            }
        }
        if (best) {
            rest.erase(taken);
            break;
        }
    }
    return best;
}

/// Null if it comes to a dead end.
RelOptInfo *join_greedily(PlannerInfo *root, std::span<RelOptInfo *> relations, int64 attempts) {
    pg::Vector<RelOptInfo *> rest;
    for (RelOptInfo *relation : relations) {
        auto place = std::ranges::upper_bound(rest, relation->rows, {}, &RelOptInfo::rows);
        rest.insert(static_cast<int>(place - rest.begin()), relation);
    }
    RelOptInfo **first = std::ranges::find_if(rest, [&](const RelOptInfo *each) { return can_lead(root, each); });
    if (first == rest.end())
        return nullptr;
    RelOptInfo *joined = *first;
    rest.erase(static_cast<int>(first - rest.begin()));
    int64 choices = std::max<int64>(attempts / rest.size() / rest.size(), 1);
    int known_joins = list_length(root->join_rel_list);
    while (joined && !rest.empty())
        joined = join_cheapest(root, joined, rest, choices);
    if (joined == nullptr) {
        // The next search must not find these.
        root->join_rel_list = list_truncate(root->join_rel_list, known_joins);
        root->join_rel_hash = nullptr;
    }
    return joined;
}

RelOptInfo *search_joins(PlannerInfo *root, int count, List *initial) {
    bool is_genetic = enable_geqo && count >= geqo_threshold;
    if (int terms = count > 3 ? terms_in_statement(root) : 0; terms > 0) {
        std::span<RelOptInfo *> relations = pg::each<RelOptInfo>(initial);
        int64 budget = max_join_attempts / terms;
        bool is_affordable = is_genetic
                                 ? genetic_attempts * count * count <= budget
                                 : count <= max_searched_relations && exhaustive_attempts(root, relations) <= budget;
        if (RelOptInfo *joined = is_affordable ? nullptr : join_greedily(root, relations, budget))
            return joined;
    }
    return next_join_search ? next_join_search(root, count, initial)
           : is_genetic     ? geqo(root, count, initial)
                            : standard_join_search(root, count, initial);
}

} // namespace

void install_join_search() {
    next_join_search = std::exchange(join_search_hook, search_joins);
}

/// The mark is in a field that only a named tuplestore uses, of entries that stay when the term is pulled up.
void mark_as_term(Query *term, int terms) {
    for (RangeTblEntry *entry : pg::each<RangeTblEntry>(term->rtable))
        if (entry->rtekind != RTE_NAMEDTUPLESTORE)
            entry->enrtuples = -terms;
}

} // namespace trickle::engine
