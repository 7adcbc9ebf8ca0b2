//! How the rows of a block are laid out in bytes.

use std::ops::Range;

use crate::pool::ask_for_huge_pages;

/// Rows in a page, the unit that is checksummed and read on its own. Part of the file format.
pub const PAGE_ROWS: usize = 64;

/// The layout of a block's payload.
///
/// A payload is a series of pages of [`PAGE_ROWS`] tokens, of which the last may be shorter. A page
/// holds its rows of the first plane, then its rows of the second, and so on, without padding and
/// never transposed. Any series of a payload's pages is thus a payload too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// How many tokens the payload holds.
    pub rows: usize,
    /// The size of one token's rows in all planes together.
    pub token_bytes: usize,
}

impl Shape {
    /// The size of the payload.
    pub fn bytes(self) -> usize {
        self.rows * self.token_bytes
    }

    /// The number of pages.
    pub fn pages(self) -> usize {
        self.rows.div_ceil(PAGE_ROWS)
    }

    /// The rows of one page.
    pub fn page_rows(self, page: usize) -> Range<usize> {
        page * PAGE_ROWS..self.rows.min((page + 1) * PAGE_ROWS)
    }

    /// Where a series of pages lies in the payload.
    pub fn page_bytes(self, pages: Range<usize>) -> Range<usize> {
        let start_of = |page: usize| self.rows.min(page * PAGE_ROWS) * self.token_bytes;
        start_of(pages.start)..start_of(pages.end)
    }

    /// Where a row starts, for the plane that has `plane_offset` bytes of each token before it.
    pub fn row_offset(self, row: usize, plane_offset: usize, row_bytes: usize) -> usize {
        let page = self.page_rows(row / PAGE_ROWS);
        page.start * self.token_bytes + page.len() * plane_offset + (row - page.start) * row_bytes
    }
}

/// The first `bytes` bytes of a reusable buffer, which grows as needed. `None` if memory is short.
pub fn staged(buffer: &mut Vec<u8>, bytes: usize) -> Option<&mut [u8]> {
    if buffer.len() < bytes {
        buffer.try_reserve_exact(bytes - buffer.len()).ok()?;
        ask_for_huge_pages(buffer.spare_capacity_mut());
        buffer.resize(bytes, 0);
    }
    Some(&mut buffer[..bytes])
}
