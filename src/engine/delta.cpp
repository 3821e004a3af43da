// A row's identity is the bytes of its tuple with a weight of zero. Past the memory limit, the rows move to
// files by the bits of their hash; identical rows meet in one file, and each file is then merged on its own.
#include "engine/delta.hpp"

#include "core/hash.hpp"
#include "pg/fence.hpp"

namespace trickle::engine {

int refresh_memory = 65536;

namespace {

constexpr std::size_t bytes_between_checks = std::size_t{32} * 1024;
/// The hash has no bits left to partition by after this.
constexpr int max_depth = 6;
constexpr int file_buffer_kilobytes = 16;

int64 &weight_in(MinimalTuple tuple) {
    return *reinterpret_cast<int64 *>(reinterpret_cast<char *>(tuple) + tuple->t_hoff - MINIMAL_TUPLE_OFFSET);
}

MinimalTuple tuple_of(const core::ZSet::Entry &entry) {
    return reinterpret_cast<MinimalTuple>(entry.row);
}

Tuplestorestate *make_file(MemoryContext context, ResourceOwner owner) {
    std::swap(owner, CurrentResourceOwner);
    Tuplestorestate *file =
        pg::in_context(context, [] { return tuplestore_begin_heap(false, false, file_buffer_kilobytes); });
    CurrentResourceOwner = owner;
    return file;
}

} // namespace

Delta::Delta(const RowShape &shape, MemoryContext pool, int depth)
    : shape_(shape), pool_(pool), context_(CurrentMemoryContext),
      table_context_(pg::make_context("trickle delta rows")), descriptor_(shape.descriptor(1)),
      slot_(MakeSingleTupleTableSlot(descriptor_, &TTSOpsMinimalTuple)), scratch_(shape.size() + 1), depth_(depth) {
    start_table();
}

Delta *Delta::create(const RowShape &shape, MemoryContext pool) {
    return pg::in_context(pg::make_context("trickle delta", pool),
                          [&] { return new (palloc(sizeof(Delta))) Delta(shape, pool, 0); });
}

Delta *Delta::copies() const {
    pg::Vector<pg::ColumnType> types;
    for (int column = 0; column < shape_.size(); column++)
        types.push_back(shape_.type(column));
    types.push_back({INT8OID});
    Delta *all = create(RowShape(types.span()), pool_);
    RowBuffer copy(types.size());
    each([&](Row row, int64 weight) {
        row.copy_to(copy.values, copy.nulls, shape_.size());
        for (; weight > 0; weight--) {
            copy.set(shape_.size(), Int64GetDatum(weight));
            all->add(copy, 1);
        }
    });
    all->finish();
    return all;
}

void Delta::start_table() {
    MemoryContextReset(table_context_);
    core::Memory &memory = pg::arena(table_context_);
    table_ = pg::make_core<core::ZSet>(memory, memory);
}

void Delta::add(Row row, int64 weight) {
    has_sign_[weight > 0] = true;
    shape_.normalize(row, scratch_.values + 1, scratch_.nulls + 1);
    add_tuple(pg::form_minimal_tuple(descriptor_, scratch_.values, scratch_.nulls), weight);
}

void Delta::add_tuple(MinimalTuple tuple, int64 weight) {
    std::string_view bytes(reinterpret_cast<char *>(tuple), tuple->t_len);
    auto hash = static_cast<uint32>(core::hash_bytes(bytes, depth_));
    pg::call_core([&] { table_->add(bytes, hash, weight); });
    if ((unchecked_bytes_ += bytes.size()) >= bytes_between_checks) {
        unchecked_bytes_ = 0;
        if (is_over_limit())
            spill();
    }
}

bool Delta::is_over_limit() const {
    Size limit = Size{1024} * refresh_memory;
    // A delta keeps a small share however much the others hold, or it would spill every few rows.
    return depth_ < max_depth && table_->entries().size() > 1 &&
           MemoryContextMemAllocated(table_context_, false) > limit / 8 &&
           MemoryContextMemAllocated(pool_, true) > limit;
}

void Delta::spill() {
    if (partitions_ == nullptr)
        partitions_ = static_cast<Partitions *>(MemoryContextAllocZero(context_, sizeof(Partitions)));
    table_->finish();
    for (const core::ZSet::Entry &entry : table_->entries()) {
        CHECK_FOR_INTERRUPTS();
        Tuplestorestate *&file = (*partitions_)[entry.hash >> (32 - partition_bits)];
        if (file == nullptr)
            file = make_file(context_, owner_);
        weight_in(tuple_of(entry)) = entry.weight;
        tuplestore_puttupleslot(file, ExecStoreMinimalTuple(tuple_of(entry), slot_, false));
    }
    start_table();
}

/// Writes the merged rows, and frees the partitions.
void Delta::merge_into(Tuplestorestate *output) {
    if (partitions_ == nullptr) {
        finish();
        for (const core::ZSet::Entry &entry : table_->entries())
            tuplestore_puttupleslot(output, ExecStoreMinimalTuple(tuple_of(entry), slot_, false));
        return;
    }
    spill();
    for (Tuplestorestate *&file : *partitions_) {
        if (file == nullptr)
            continue;
        pg::in_context(pg::make_context("trickle delta", pool_), [&] {
            Delta part(shape_, pool_, depth_ + 1);
            while (tuplestore_gettupleslot(file, true, false, slot_)) {
                CHECK_FOR_INTERRUPTS();
                MinimalTuple tuple = reinterpret_cast<MinimalTupleTableSlot *>(slot_)->mintuple;
                // A file does not keep the padding that follows a tuple's length.
                memset(tuple->mt_padding, 0, sizeof tuple->mt_padding);
                part.add_tuple(tuple, std::exchange(weight_in(tuple), 0));
            }
            tuplestore_end(std::exchange(file, nullptr));
            part.merge_into(output);
            MemoryContextSwitchTo(context_);
            part.release();
        });
    }
    partitions_ = nullptr;
}

void Delta::finish() {
    if (partitions_) {
        spilled_ = make_file(context_, owner_);
        merge_into(spilled_);
        size_ = tuplestore_tuple_count(spilled_);
        return;
    }
    table_->finish();
    for (const core::ZSet::Entry &entry : table_->entries())
        weight_in(tuple_of(entry)) = entry.weight;
    entries_ = table_->entries();
    size_ = std::ssize(entries_);
}

/// The number of tuples, and then each of them, aligned.
dsm_segment *Delta::share() const {
    Size bytes = sizeof size_;
    for (const core::ZSet::Entry &entry : entries_)
        bytes += MAXALIGN(entry.size);
    dsm_segment *segment = dsm_create(bytes, 0);
    char *next = static_cast<char *>(memcpy(dsm_segment_address(segment), &size_, sizeof size_)) + sizeof size_;
    for (const core::ZSet::Entry &entry : entries_)
        next = static_cast<char *>(memcpy(next, entry.row, entry.size)) + MAXALIGN(entry.size);
    return segment;
}

Delta *Delta::attach(const RowShape &shape, dsm_handle handle) {
    dsm_segment *segment = dsm_find_mapping(handle);
    if (segment == nullptr && (segment = dsm_attach(handle)) == nullptr)
        elog(ERROR, "could not map the changes of a refresh");
    // Other scans may read it too, so it stays until the worker exits.
    dsm_pin_mapping(segment);
    Delta *delta = create(shape, CurrentMemoryContext);
    char *next = static_cast<char *>(dsm_segment_address(segment));
    memcpy(&delta->size_, next, sizeof size_);
    next += sizeof size_;
    auto *entries =
        static_cast<core::ZSet::Entry *>(palloc_extended(sizeof(core::ZSet::Entry) * delta->size_, MCXT_ALLOC_HUGE));
    for (core::ZSet::Entry &entry : std::span(entries, delta->size_)) {
        entry.row = next;
        next += MAXALIGN(tuple_of(entry)->t_len);
    }
    delta->entries_ = std::span(entries, delta->size_);
    return delta;
}

void Delta::release() {
    if (spilled_)
        tuplestore_end(spilled_);
    MemoryContextDelete(context_);
}

Delta::Cursor::Cursor(const Delta &delta)
    : delta_(delta), slot_(MakeSingleTupleTableSlot(delta.descriptor_, &TTSOpsMinimalTuple)) {
    if (delta.spilled_)
        read_pointer_ = tuplestore_alloc_read_pointer(delta.spilled_, EXEC_FLAG_REWIND);
}

bool Delta::Cursor::next() {
    CHECK_FOR_INTERRUPTS();
    if (delta_.spilled_) {
        tuplestore_select_read_pointer(delta_.spilled_, read_pointer_);
        return pg::in_context(slot_->tts_mcxt,
                              [&] { return tuplestore_gettupleslot(delta_.spilled_, true, false, slot_); });
    }
    if (position_ == delta_.entries_.size())
        return false;
    move_to(position_++);
    return true;
}

void Delta::Cursor::move_to(std::size_t index) {
    ExecStoreMinimalTuple(tuple_of(delta_.entries_[index]), slot_, false);
}

void Delta::Cursor::rewind() {
    position_ = 0;
    if (delta_.spilled_) {
        tuplestore_select_read_pointer(delta_.spilled_, read_pointer_);
        tuplestore_rescan(delta_.spilled_);
    }
}

} // namespace trickle::engine
