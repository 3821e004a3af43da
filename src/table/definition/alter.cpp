#include "table/definition/alter.hpp"

#include "pg/trees/reanalysis.hpp"
#include "table/definition/replacement.hpp"
#include "table/definition/rule.hpp"
#include "table/immediate/immediate.hpp"
#include "table/output/consumer.hpp"
#include "table/output/contract.hpp"
#include "table/refresh/refresh.hpp"
#include "table/refresh/upstream.hpp"
#include "table/rollups/freeze.hpp"
#include "table/rollups/rollup.hpp"
#include "table/rollups/safeguards.hpp"
#include "table/fresh/reads.hpp"
#include "table/refresh/key.hpp"

namespace trickle::table {

namespace {

/// A name with no value is one that a dump has withheld.
bool is_withheld(const char *setting) {
    return !strchr(setting, '=');
}

class Alterer {
  public:
    Alterer(Oid table, const Alteration &alteration) : table_(table), alteration_(alteration) {}

    void run();

  private:
    void read_definitions();
    void lock() const;
    bool has_other_key() const;
    bool needs_replacement() const;
    void settle_history() const;
    void change_frozen(const Definition &definition, bool has_history) const;
    void apply(const Replacement *replacement);

    const Query *query() const { return new_query_ ? new_query_ : stored_query(table_); }
    Naming naming() const { return new_query_ ? Naming::AsInQuery : Naming::AsInTable; }
    bool changes_frozen() const { return !pg::is_same_text(old_.frozen, wanted_.frozen); }
    bool changes_contract() const {
        return new_query_ || changes_frozen() || wanted_.mode != old_.mode ||
               !std::ranges::equal(wanted_.key, old_.key, pg::is_same_text);
    }

    Oid table_;
    const Alteration &alteration_;
    const Query *new_query_ = nullptr;
    Definition old_ = {};
    Definition wanted_ = {};
};

void Alterer::read_definitions() {
    old_ = get_definition(table_);
    wanted_ = alteration_.applied_to(old_);
    if (new_query_) {
        wanted_.settings = old_.settings.copy();
        wanted_.settings.keep_if(std::not_fn(is_withheld));
        for (const char *setting : plan::session_settings_for(new_query_))
            if (!wanted_.setting(pnstrdup(setting, strcspn(setting, "="))))
                wanted_.settings.push_back(setting);
    }
    // The checks take the lock that writers wait for, so they are made when it is taken anyway.
    if (!pg::is_locked(pg::Lock::Refresh, table_, ExclusiveLock))
        return;
    if (old_.is_external && !wanted_.is_external)
        refuse_if_consumed(table_, "return to MANAGED");
    if (changes_contract())
        refuse_if_consumed(table_, "be given another query, key or refresh mode");
}

void Alterer::lock() const {
    bool is_immediate = get_definition(table_).mode == RefreshMode::Immediate;
    bool suspends = !is_immediate && alteration_.is_suspended == true;
    if (alteration_.query_text || alteration_.mode || alteration_.key || alteration_.frozen || is_immediate) {
        if (suspends)
            pg::lock(pg::Lock::Impatient, InvalidOid, ShareLock);
        lock_with_upstream(table_);
    } else if (suspends) {
        interrupt_refreshes(table_);
    }
    lock_table(table_);
}

bool Alterer::has_other_key() const {
    auto key_of = [](const Definition &definition, const Query *query) {
        pg::Vector<int> key;
        run_as_table(definition, [&] {
            plan::Circuit circuit = circuit_for(definition, query);
            key = locating_columns(circuit).copy();
            key.push_back(circuit.key && circuit.key->is_primary);
        });
        return key;
    };
    bool is_same = false;
    // The old query may be one that no longer works.
    pg::attempt_on_data(
        [&] { is_same = std::ranges::equal(key_of(old_, stored_query(table_)), key_of(wanted_, query())); });
    return !is_same;
}

/// Otherwise the difference is written in place, which readers do not wait for, and consumers get as changes.
bool Alterer::needs_replacement() const {
    return changes_contract() && !old_.frozen && !wanted_.frozen && !old_.partition_width &&
           get_state(table_).data_snapshot && can_be_replaced(table_) && may_hold_up_users(wanted_, query()) &&
           ((old_.is_maintained() && new_query_) || !has_same_columns(table_, query(), naming()) || has_other_key());
}

/// Under the old definition. Rows that another condition freezes must be up to date by then.
void Alterer::settle_history() const {
    if (!old_.frozen || !changes_contract())
        return;
    before_redefinition(table_);
    if (!changes_frozen())
        return;
    require_still_frozen(old_, wanted_.frozen, new_query_ != nullptr, alteration_.is_confirmed);
    if (wanted_.frozen && get_rollup(table_).boundary.text) {
        Request request{table_};
        request.demand = {Action::Reinitialize, "its options were changed"};
        refresh(request);
    }
}

void Alterer::change_frozen(const Definition &definition, bool has_history) const {
    if (definition.frozen)
        start_freezing(definition, has_history);
    else
        remove_rollup(table_);
    tie_to_rule(table_, true);
}

void Alterer::apply(const Replacement *replacement) {
    settle_history();
    pg::Vector<Oid> filled = new_query_ ? filled_tables() : pg::Vector<Oid>();
    bool is_filled = get_state(table_).data_snapshot || get_state(table_).is_restored;
    bool goes_to_writers = is_filled && wanted_.is_maintained() && !old_.is_maintained() && !replacement;
    bool catches_up_first = goes_to_writers && may_hold_up_users(wanted_, query());
    Definition first = catches_up_first ? wanted_.suspended() : wanted_;
    // The condition may name columns that the table is yet to get.
    Definition unfrozen = first;
    unfrozen.frozen = nullptr;
    store_definition(new_query_ ? unfrozen : first);
    if (!first.is_maintained())
        discharge(table_);
    Checks checks;
    if (new_query_) {
        store_rule(table_, new_query_);
        refuse_cycle(table_);
        checks = fit_columns(first, new_query_, Naming::AsInQuery, alteration_.is_confirmed);
        store_definition(first);
    }
    if (changes_frozen())
        change_frozen(first, get_rollup(table_).boundary.text != nullptr);
    if (replacement) {
        add_checks(first, checks);
        replacement->take_over(new_query_ ? "its query was changed" : "its options were changed");
    } else if (changes_contract()) {
        establish(first, is_filled,
                  new_query_         ? "its query was changed"
                  : changes_frozen() ? "its options were changed"
                                     : nullptr);
        add_checks(first, checks);
    }
    refill(filled.span());
    // Writers take over from a table that is up to date.
    if (catches_up_first) {
        hand_to_writers(wanted_);
    } else if (goes_to_writers) {
        Request request{table_, Upstream::Joined};
        refresh(request);
    }
    if (wanted_.is_fresh != old_.is_fresh)
        fit_loader(wanted_);
    if (changes_contract() || alteration_.is_external == true)
        note_contract(table_);
}

void Alterer::run() {
    // The writers of an IMMEDIATE table would wait for the lock that keeps out its refreshes.
    bool locks_late = get_definition(table_).is_maintained() && (alteration_.query_text || alteration_.key);
    if (!locks_late)
        lock();
    new_query_ = alteration_.query_text ? analyze_query(alteration_.query_text) : nullptr;
    read_definitions();
    if (needs_replacement()) {
        LockRelationOid(table_, ShareUpdateExclusiveLock);
        read_definitions();
        Replacement replacement(wanted_, query(), naming());
        replacement.when_free([&] {
            read_definitions();
            apply(&replacement);
        });
        return;
    }
    if (locks_late) {
        lock();
        read_definitions();
    }
    apply(nullptr);
}

} // namespace

Definition Alteration::applied_to(Definition definition) const {
    definition.query_text = query_text ? query_text : definition.query_text;
    definition.schedule = schedule ? schedule : definition.schedule;
    definition.mode = mode.value_or(definition.mode);
    definition.is_suspended = is_suspended.value_or(definition.is_suspended);
    definition.is_external = is_external.value_or(definition.is_external);
    definition.is_fresh = is_fresh.value_or(definition.is_fresh);
    definition.key = key.value_or(definition.key);
    definition.notify_channel = notify_channel.value_or(definition.notify_channel);
    definition.frozen = frozen.value_or(definition.frozen);
    return definition;
}

Alteration alteration_to(Oid table, const Definition &wanted) {
    Definition old = get_definition(table);
    Alteration alteration;
    // It keeps no lock that a redefinition under way would wait for.
    if (ErrorData *error = pg::peek([&] {
            LockRelationOid(table, AccessShareLock);
            if (std::ranges::any_of(old.settings, is_withheld) ||
                !pg::is_same_query(analyze_query(wanted.query_text), stored_query(table)))
                alteration.query_text = wanted.query_text;
        }))
        ReThrowError(error);
    if (pg::call_core([&] { return core::parse_schedule(old.schedule) != core::parse_schedule(wanted.schedule); }))
        alteration.schedule = wanted.schedule;
    if (old.mode != wanted.mode)
        alteration.mode = wanted.mode;
    if (old.is_external != wanted.is_external)
        alteration.is_external = wanted.is_external;
    if (old.is_fresh != wanted.is_fresh)
        alteration.is_fresh = wanted.is_fresh;
    if (!std::ranges::equal(old.key, wanted.key, pg::is_same_text))
        alteration.key = wanted.key;
    if (!pg::is_same_text(old.notify_channel, wanted.notify_channel))
        alteration.notify_channel = wanted.notify_channel;
    if (!pg::is_same_text(old.frozen, wanted.frozen))
        alteration.frozen = wanted.frozen;
    return alteration;
}

void alter(Oid table, const Alteration &alteration) {
    Alterer(table, alteration).run();
}

} // namespace trickle::table
