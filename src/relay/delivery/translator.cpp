#include "relay/delivery/translator.hpp"

#include "relay/groups/policy.hpp"

namespace trickle::relay {

Decoder *Translator::make_decoder(Oid leaf) const {
    // One that has moved from one of the stream's tables to another is in both, and gone from the first.
    const Table *table = shape_.table_of(leaf);
    if (table == nullptr)
        table = std::ranges::find_if(shape_.tables, [&](const Table &each) { return each.find_leaf(leaf); });
    std::optional<Choice> choice =
        table == shape_.tables.end() ? std::nullopt : standing_.selection.choice_for(table->root);
    if (!choice)
        return nullptr;
    require_readable(standing_.group.stream, table->root);
    return pg::make<Decoder>(*table, *table->find_leaf(leaf), *choice, standing_, router_, is_snapshot_);
}

Decoder *Translator::decoder_for(Oid leaf) {
    int index = static_cast<int>(std::ranges::lower_bound(known_, leaf, {}, &Known::leaf) - known_.begin());
    if (index == known_.size() || known_[index].leaf != leaf)
        pg::in_context(context_, [&] { known_.insert(index, {leaf, make_decoder(leaf)}); });
    return known_[index].decoder;
}

bool Translator::is_for_others(const Entry &entry) {
    Decoder *decoder = router_.has_all() ? nullptr : decoder_for(entry.source);
    if (decoder == nullptr || entry.operation == core::Operation::Truncate)
        return false;
    MemoryContextReset(scratch_);
    return !pg::in_context(scratch_, [&] { return decoder->is_in_share(entry.batch, entry.operation); });
}

Translation Translator::translate(std::span<Entry> entries, int index, core::Xid xid, uint64 run, Change &change) {
    Entry &entry = entries[index];
    Decoder *decoder = decoder_for(entry.source);
    if (decoder == nullptr)
        return {false};
    change.table = &decoder->table();
    if (entry.operation == core::Operation::Truncate)
        return router_.wants({}) && decoder->wants(Op::Truncate) ? translate_truncate(entries, index, xid, run, change)
                                                                 : Translation{false};
    if (form_ == Form::Cells)
        return decoder->decode_cells(entry.batch, entry.operation, change), Translation{};
    Decoder::Outcome outcome = decoder->decode(entry.batch, entry.operation, change);
    if (outcome == Decoder::Outcome::Undecided)
        return {.failure = decoder->failure(), .is_undecided = true};
    return {outcome != Decoder::Outcome::Unwanted, outcome == Decoder::Outcome::Failed ? decoder->failure() : nullptr};
}

/// One command leaves an entry for each leaf. The last of them stands for all.
Translation Translator::translate_truncate(std::span<Entry> entries, int index, core::Xid xid, uint64 run,
                                           Change &change) {
    const Decoder &decoder = *decoder_for(entries[index].source);
    const Table &table = decoder.table();
    auto is_truncate = [&](int i) {
        return i >= 0 && i < std::ssize(entries) && entries[i].operation == core::Operation::Truncate;
    };
    pg::Vector<Oid> emptied;
    for (int i = index + 1; is_truncate(i); i++)
        if (table.find_leaf(entries[i].source))
            return {false};
    for (int i = index; is_truncate(i); i--)
        emptied.push_back(entries[i].source);

    change[Change::relation] = decoder.relation();
    bool is_whole = std::ranges::all_of(table.leaves, [&](const Leaf &leaf) {
        if (leaf.is_gone || emptied.contains(leaf.table))
            return true;
        // It may have joined later.
        std::optional<feed::Subscription> subscription = feed::find_subscription(standing_.group.stream, leaf.table);
        return subscription && subscription->ordered_since &&
               subscription->ordered_since->covers(xid, run << feed::run_shift);
    });
    change[Change::op] = CStringGetTextDatum(is_whole ? "TRUNCATE" : "SCHEMA");
    if (is_whole)
        return {};
    change[Change::new_row] = describe_change(standing_.selection, &table, table, true).jsonb();
    return {true, psprintf("Only some partitions or children of table %s were truncated.", table.name), true};
}

} // namespace trickle::relay
