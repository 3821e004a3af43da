// The rows of one group, in order, as a B-tree whose pages are rows of the stage's table.
//
// A leaf has distinct entries with their counts. Any other page has an item for each page below it: the first entry
// there, the number of rows, the longest run of equal ones, and partial aggregates. So the row at any place, the mode
// and the aggregates all follow from one path. The root is kept in the group's own row, and for most groups is all
// there is.
#pragma once

#include "engine/aggregates/transition.hpp"
#include "engine/storage/locator.hpp"
#include "engine/storage/order.hpp"

namespace trickle::engine {

struct Item {
    /// The entry's values, packed.
    std::string_view entry;
    int64 count;
    int64 page = 0;
    int64 longest_run = 0;
    std::string_view partials = {};
    /// The same as a row of the stage's input, once that is needed.
    Row row = {};
};

struct Page {
    bool is_leaf = true;
    pg::Vector<Item> items = {};

    static Page read(StateReader &bytes);
    void write(StateWriter &bytes) const;
    int64 count() const;
};

/// Reads and writes the trees of a stage. What it returns lives in the current context.
class Trees {
  public:
    /// `combined` are the aggregates of which pages keep partial states.
    Trees(const plan::Stage &stage, const Locator &locator, Writer &writer, const pg::Vector<Transition *> &combined);

    /// For a row of the stage's input. It has no keys.
    Item item_for(Row row, int64 weight) const;
    Row row_of(Item &item) const;
    const RowOrder &order() const { return order_; }

    /// Returns the new root. It sorts the changes, whose counts are their weights.
    Page apply(const Page &root, std::span<Item> changes);

    /// The place is counted from 0.
    Row at(Page page, int64 place);
    /// The first of the longest runs.
    Row mode(Page page);
    /// The state of each combined aggregate over all that is below the page.
    pg::Vector<Transition::State> states_of(const Page &page);
    /// In order, with the count of each.
    template <class Visit>
    void each_entry(const Page &page, Visit visit) {
        for (Item &item : page.items)
            if (page.is_leaf)
                visit(row_of(item), item.count);
            else
                with_page(item.page, [&](const Page &below, int64) { each_entry(below, visit); });
    }

    void end() { lookup_.end(); }

  private:
    Page load(int64 id, int64 *address = nullptr);
    /// Calls `work(page, address)` in a context that ends with it.
    template <class Work>
    void with_page(int64 id, Work work) {
        MemoryContext context = pg::make_context("trickle page");
        pg::in_context(context, [&] {
            int64 address;
            Page page = load(id, &address);
            work(page, address);
        });
        MemoryContextDelete(context);
    }
    int compare(Item &a, Item &b, bool by_bytes) const;
    Page merge(const Page &leaf, std::span<Item> changes) const;
    Page descend(const Page &page, std::span<Item> changes);
    int piece_end(const Page &page, int first) const;
    /// Writes it as one page or more, or none. The first takes the place of the stored row, if `id` says there is one.
    pg::Vector<Item> store(const Page &page, int64 id, int64 address);
    void write_page(int64 id, std::optional<int64> address, const Page *page);
    Item summary(const Page &page, int64 id);
    /// Its first item, and the rows in it.
    std::pair<int, int64> longest_run(const Page &page) const;
    int64 new_id();

    const plan::Stage &stage_;
    const Locator &locator_;
    Writer &writer_;
    Lookup lookup_;
    pg::Vector<Transition *> combined_;
    pg::Vector<pg::ColumnType> types_;
    RowShape shape_;
    RowOrder order_;
    /// Equal entries then stay in one leaf.
    bool counts_runs_;
    RowBuffer row_;
    TupleTableSlot *stored_;
    /// Pages have negative numbers in the place of a hash. Zero until it is needed.
    int64 last_id_ = 0;
    bool has_written_ = false;
};

} // namespace trickle::engine
