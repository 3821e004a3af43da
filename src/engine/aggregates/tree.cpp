#include "engine/aggregates/tree.hpp"

#include "engine/storage/apply.hpp"
#include "engine/storage/ordered_scan.hpp"
#include "pg/session/snapshots.hpp"
#include "plan/stages/block.hpp"

namespace trickle::engine {

namespace {

/// A row of up to about 2 kB stays in line and uncompressed.
constexpr std::size_t max_page_bytes = 1700, new_page_bytes = 1300;
/// Past a leaf, whatever the size of the items.
constexpr int min_fanout = 4;

std::size_t bytes_of(const Item &item) {
    constexpr std::size_t in_leaf = 2, above = 10;
    return item.entry.size() + item.partials.size() + (item.page == 0 ? in_leaf : above);
}

bool is_too_large(const Page &page) {
    std::size_t bytes = 0;
    for (const Item &item : page.items)
        bytes += bytes_of(item);
    return bytes > max_page_bytes && page.items.size() >= (page.is_leaf ? 2 : 2 * min_fanout);
}

std::string_view copy_of(std::string_view bytes) {
    return pg::payload(pg::varlena_datum(bytes.empty() ? "" : bytes));
}

} // namespace

Page Page::read(StateReader &bytes) {
    Page page = {bytes.number() != 0};
    for (int64 left = bytes.number(); left > 0; left--) {
        Item &item = page.items.push_back({bytes.bytes(), bytes.number()});
        if (!page.is_leaf) {
            item.page = bytes.number();
            item.longest_run = bytes.number();
            item.partials = bytes.bytes();
        }
    }
    return page;
}

void Page::write(StateWriter &bytes) const {
    bytes.number(is_leaf);
    bytes.number(items.size());
    for (const Item &item : items) {
        bytes.bytes(item.entry);
        bytes.number(item.count);
        if (!is_leaf) {
            bytes.number(item.page);
            bytes.number(item.longest_run);
            bytes.bytes(item.partials);
        }
    }
}

int64 Page::count() const {
    int64 count = 0;
    for (const Item &item : items)
        count += item.count;
    return count;
}

Trees::Trees(const plan::Stage &stage, const Locator &locator, Writer &writer, const pg::Vector<Transition *> &combined)
    : stage_(stage), locator_(locator), writer_(writer), lookup_(locator, writer), combined_(combined),
      types_(plan::types_of(stage.input)), shape_(types_.span()), order_(types_.span(), stage.tree.order),
      counts_runs_(std::ranges::count(stage.tree.results, plan::Tree::Result::Kind::Mode, &plan::Tree::Result::kind) >
                   0),
      row_(writer.shape().size()), stored_(writer.make_slot()) {
    std::fill_n(row_.nulls, stage.columns.size(), true);
}

Item Trees::item_for(Row row, int64 weight) const {
    StateWriter bytes(shape_.size() * sizeof(int128));
    for (int column = stage_.fold.keys.size(); column < shape_.size(); column++)
        if (Datum scratch; row.nulls[column])
            bytes.number(-1);
        else
            bytes.bytes(shape_.image(column, row, scratch));
    return {pg::payload(bytes.finish()), weight};
}

Row Trees::row_of(Item &item) const {
    if (item.row.values)
        return item.row;
    RowBuffer row(shape_.size());
    StateReader bytes(item.entry);
    for (int column = stage_.fold.keys.size(); column < shape_.size(); column++) {
        std::optional<std::string_view> image = bytes.bytes_or_null();
        row.set(column, image ? shape_.from_image(column, *image) : 0, !image);
    }
    return item.row = row;
}

int Trees::compare(Item &a, Item &b, bool by_bytes) const {
    int order = order_.compare(row_of(a), row_of(b));
    return order == 0 && by_bytes ? a.entry.compare(b.entry) : order;
}

Page Trees::load(int64 id, int64 *address) {
    row_.set(stage_.columns.size(), Int64GetDatum(id));
    lookup_.start(row_);
    TupleTableSlot *stored = lookup_.next();
    if (stored == nullptr)
        raise_diverged(writer_.table());
    if (address)
        *address = address_of(stored);
    StateReader bytes = StateReader::of_group(copy_of(pg::payload(Row::of(stored).values[stage_.columns.size() + 1])));
    return Page::read(bytes);
}

int64 Trees::new_id() {
    if (last_id_ == 0) {
        Relation index = index_open(locator_.index, AccessShareLock);
        IndexScanDesc scan = pg::begin_index_scan(writer_.table(), index, GetActiveSnapshot(), 0);
        index_rescan(scan, nullptr, 0, nullptr, 0);
        if (index_getnext_slot(scan, ForwardScanDirection, stored_))
            last_id_ = std::min<int64>(DatumGetInt64(Row::of(stored_).values[stage_.columns.size()]), 0);
        index_endscan(scan);
        index_close(index, NoLock);
    }
    return --last_id_;
}

/// Without a page, it removes the stored row.
void Trees::write_page(int64 id, std::optional<int64> address, const Page *page) {
    if (address && !fetch_row(writer_.table(), *address, stored_))
        raise_diverged(writer_.table());
    if (page) {
        StateWriter bytes = StateWriter::for_group();
        page->write(bytes);
        row_.set(stage_.columns.size(), Int64GetDatum(id));
        row_.set(stage_.columns.size() + 1, bytes.finish());
    }
    writer_.replace(address ? stored_ : nullptr, page ? std::optional<Row>(row_) : std::nullopt);
    has_written_ = true;
}

std::pair<int, int64> Trees::longest_run(const Page &page) const {
    std::pair<int, int64> best = {0, 0}, run = best;
    for (int i = 0; i < page.items.size(); i++) {
        if (!page.is_leaf || i == 0 || compare(page.items[i - 1], page.items[i], false) != 0)
            run = {i, 0};
        run.second += page.is_leaf ? page.items[i].count : page.items[i].longest_run;
        best = run.second > best.second ? run : best;
    }
    return best;
}

pg::Vector<Transition::State> Trees::states_of(const Page &page) {
    pg::Vector<Transition::State> states;
    for (const Transition *aggregate : combined_)
        states.push_back(aggregate->start());
    for (Item &item : page.items) {
        StateReader partials(item.partials);
        for (int i = 0; i < states.size(); i++)
            if (page.is_leaf)
                combined_[i]->feed(states[i], row_of(item), item.count);
            else
                combined_[i]->combine(states[i], combined_[i]->read(partials));
    }
    return states;
}

Item Trees::summary(const Page &page, int64 id) {
    StateWriter partials;
    for (int i = 0; const Transition::State &state : states_of(page))
        combined_[i++]->write(state, partials);
    return {page.items[0].entry, page.count(), id, counts_runs_ ? longest_run(page).second : 0,
            pg::payload(partials.finish())};
}

int Trees::piece_end(const Page &page, int first) const {
    int end = first, least = page.is_leaf ? 1 : min_fanout;
    for (std::size_t bytes = 0; end < page.items.size() && (bytes < new_page_bytes || end - first < least); end++)
        bytes += bytes_of(page.items[end]);
    while (page.is_leaf && counts_runs_ && end < page.items.size() &&
           compare(page.items[end - 1], page.items[end], false) == 0)
        end++;
    return end;
}

pg::Vector<Item> Trees::store(const Page &page, int64 id, int64 address) {
    pg::Vector<Item> summaries;
    if (page.items.empty())
        write_page(id, address, nullptr);
    bool splits = is_too_large(page);
    for (int first = 0, end; first < page.items.size(); first = end) {
        end = splits ? piece_end(page, first) : page.items.size();
        Page piece = {page.is_leaf};
        piece.items.append(page.items.span().subspan(first, end - first));
        bool is_new = id == 0 || first > 0;
        id = is_new ? new_id() : id;
        write_page(id, is_new ? std::nullopt : std::optional(address), &piece);
        summaries.push_back(summary(piece, id));
    }
    return summaries;
}

Page Trees::merge(const Page &leaf, std::span<Item> changes) const {
    Page merged;
    Item *next = leaf.items.begin();
    for (Item &change : changes) {
        Item *place =
            std::partition_point(next, leaf.items.end(), [&](Item &item) { return compare(item, change, true) < 0; });
        merged.items.append(std::span(std::exchange(next, place), place));
        if (next != leaf.items.end() && next->entry == change.entry)
            merged.items.push_back(*next++);
        if (!merged.items.empty() && merged.items.back().entry == change.entry)
            merged.items.back().count += change.count;
        else
            merged.items.push_back(change);
        if (merged.items.back().count < 0)
            raise_diverged(writer_.table());
    }
    merged.items.append(std::span(next, leaf.items.end()));
    merged.items.keep_if([](const Item &item) { return item.count > 0; });
    return merged;
}

Page Trees::descend(const Page &page, std::span<Item> changes) {
    check_stack_depth();
    if (page.is_leaf)
        return merge(page, changes);
    Page changed = {false};
    MemoryContext outer = CurrentMemoryContext;
    Item *next = page.items.begin();
    while (!changes.empty()) {
        auto precedes = [&](Item &change, Item &item) { return compare(change, item, !counts_runs_) < 0; };
        Item *after =
            std::partition_point(next + 1, page.items.end(), [&](Item &item) { return !precedes(changes[0], item); });
        auto rest = std::partition_point(changes.begin() + 1, changes.end(), [&](Item &change) {
            return after == page.items.end() || precedes(change, *after);
        });
        changed.items.append(std::span(std::exchange(next, after), after - 1));
        with_page(after[-1].page, [&](const Page &below, int64 address) {
            for (const Item &item : store(descend(below, {changes.begin(), rest}), after[-1].page, address))
                pg::in_context(outer, [&] {
                    changed.items.push_back(
                        {copy_of(item.entry), item.count, item.page, item.longest_run, copy_of(item.partials)});
                });
        });
        changes = {rest, changes.end()};
    }
    changed.items.append(std::span(next, page.items.end()));
    return changed;
}

Page Trees::apply(const Page &root, std::span<Item> changes) {
    // Their rows must outlive the contexts of the pages.
    for (Item &change : changes)
        row_of(change);
    qsort_arg(
        changes.data(), changes.size(), sizeof(Item),
        [](const void *a, const void *b, void *trees) {
            return static_cast<Trees *>(trees)->compare(*static_cast<Item *>(const_cast<void *>(a)),
                                                        *static_cast<Item *>(const_cast<void *>(b)), true);
        },
        this);

    auto see_pages = [&] {
        if (std::exchange(has_written_, false))
            pg::see_own_writes();
    };
    Page page = descend(root, changes);
    see_pages();
    while (!page.is_leaf && page.items.size() == 1) {
        int64 id = page.items[0].page, address;
        page = load(id, &address);
        write_page(id, address, nullptr);
    }
    // One long run cannot be split.
    while (is_too_large(page) && piece_end(page, 0) < page.items.size())
        page = {false, store(page, 0, 0)};
    see_pages();
    return page.items.empty() ? Page() : page;
}

Row Trees::at(Page page, int64 place) {
    for (Item *item = page.items.begin(); item != page.items.end();)
        if (place >= item->count) {
            place -= item++->count;
        } else if (page.is_leaf) {
            return row_of(*item);
        } else {
            page = load(item->page);
            item = page.items.begin();
        }
    raise_diverged(writer_.table());
}

Row Trees::mode(Page page) {
    while (!page.is_leaf)
        page = load(page.items[longest_run(page).first].page);
    return row_of(page.items[longest_run(page).first]);
}

} // namespace trickle::engine
