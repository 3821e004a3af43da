// Which tables are captured, with which columns, and where each consumer has got to.
#pragma once

#include "core/frontier.hpp"
#include "pg/catalog.hpp"

namespace trickle::feed {

/// The OID of the object that reads the feed.
using Consumer = Oid;

struct Source {
    Oid relation;
    Oid buffer;
    bool uses_triggers;
    Bitmapset *columns;
    int64 layout_version;
    /// An encoded frontier. What it covers may have been captured with fewer columns, or not at all.
    Datum widened_at;
};

struct Subscription {
    Consumer consumer;
    Oid source;
    Bitmapset *columns;
};

std::optional<Source> find_source(Oid relation);
/// Also tells every backend's capture of the change.
void store_source(const Source &source);
void remove_source(Oid relation);

pg::Vector<Subscription> subscriptions_of(Consumer consumer);
pg::Vector<Subscription> subscriptions_to(Oid source);
void store_subscription(const Subscription &subscription);
void remove_subscription(Consumer consumer, Oid source);

std::optional<core::Frontier> find_cursor(Consumer consumer);
void store_cursor(Consumer consumer, const core::Frontier &frontier);
void remove_cursor(Consumer consumer);

/// The source's buffer may lack any batch that this covers.
std::optional<core::Frontier> find_cleaned_through(Oid source);
void store_cleaned_through(Oid source, const core::Frontier &frontier);

/// False if a change that the frontier does not cover may have been cleaned up, or captured too narrowly.
bool is_recorded_after(Oid source, const core::Frontier &frontier);

Datum frontier_datum(const core::Frontier &frontier);
core::Frontier frontier_from(Datum stored);

/// What the snapshot sees of other transactions, and none of this one.
core::Frontier committed_frontier(Snapshot snapshot);

} // namespace trickle::feed
