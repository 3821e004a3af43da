#include "live/worker/queue.hpp"

namespace trickle::live {

Queue::Queue(MemoryContext context) : changes(context) {
    HASHCTL shape = {};
    shape.keysize = sizeof(int64);
    shape.entrysize = sizeof(Slot);
    shape.hcxt = context;
    slots_ = hash_create("trickle live results", 16, &shape, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

Entry &Queue::add(int64 id) {
    Entry &entry = static_cast<Slot *>(hash_search(slots_, &id, HASH_ENTER, nullptr))->entry;
    entry = {};
    entry.id = id;
    return entry;
}

Entry *Queue::find(int64 id) const {
    auto *slot = static_cast<Slot *>(hash_search(slots_, &id, HASH_FIND, nullptr));
    return slot ? &slot->entry : nullptr;
}

void Queue::remove(Entry &entry) {
    if (entry.due)
        take(entry);
    hash_search(slots_, &entry.id, HASH_REMOVE, nullptr);
}

void Queue::enqueue(Entry &entry, Requery kind, const Hit *hit) {
    entry.has_stale_routes |= hit == nullptr;
    if (entry.is_resting)
        return;
    if (!entry.due) {
        entry.ticket = ++last_ticket_;
        entry.previous = std::exchange(last_, &entry);
        (entry.previous ? entry.previous->next : first_) = &entry;
    }
    if (entry.due.value_or(Requery::ByKey) == Requery::ByKey)
        entry.due = kind;
    if (entry.due != Requery::ByKey || hit == nullptr)
        return;
    Hit *known = std::ranges::find(entry.hits, hit->route, &Hit::route);
    if (known == entry.hits.end())
        pg::in_context(changes.context(), [&] { entry.hits.push_back(*hit); });
    else
        *known |= *hit;
}

void Queue::enqueue_all(Requery reason) {
    each([&](Entry &entry) { enqueue(entry, reason); });
}

void Queue::bound_changes() {
    if (changes.is_complete())
        return;
    for (Entry *entry = first_; entry; entry = entry->next) {
        enqueue(*entry, Requery::ResourceLimit);
        entry->hits = {};
    }
    changes.clear();
}

Queue::Task Queue::take(Entry &entry) {
    (entry.previous ? entry.previous->next : first_) = entry.next;
    (entry.next ? entry.next->previous : last_) = entry.previous;
    entry.previous = entry.next = nullptr;
    return {std::exchange(entry.due, {}).value_or(Requery::Repair), std::exchange(entry.hits, {})};
}

void Queue::put_back(Entry &entry, Task task) {
    entry.due = task.kind;
    entry.hits = task.hits;
    entry.ticket = first_ ? std::min(entry.ticket, first_->ticket) : entry.ticket;
    entry.next = std::exchange(first_, &entry);
    (entry.next ? entry.next->previous : last_) = &entry;
}

} // namespace trickle::live
