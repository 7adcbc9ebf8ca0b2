//! One loaded ELF file, read in memory as the dynamic loader left it.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::slice;

use libc::{Elf64_Phdr, Elf64_Sym, PT_DYNAMIC, PT_LOAD, PT_NOTE, dl_phdr_info};

const DT_NEEDED: u64 = 1;
const DT_PLTRELSZ: u64 = 2;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_RELA: u64 = 7;
const DT_RELASZ: u64 = 8;
const DT_SONAME: u64 = 14;
const DT_JMPREL: u64 = 23;
const DT_GNU_HASH: u64 = 0x6fff_fef5;

/// The program or one of its shared libraries. It stays loaded for `'a`.
#[derive(Clone, Copy)]
pub struct Object<'a> {
    /// The name by which it was loaded, which is empty for the program.
    pub path: &'a CStr,
    base: usize,
    segments: &'a [Elf64_Phdr],
}

impl<'a> Object<'a> {
    /// # Safety
    ///
    /// `info` comes from `dl_iterate_phdr`, and nothing is unloaded during `'a`.
    pub(super) unsafe fn new(info: &dl_phdr_info) -> Self {
        // SAFETY: the name and the segments belong to the loaded file.
        let (path, segments) = unsafe {
            (
                CStr::from_ptr(info.dlpi_name),
                slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()),
            )
        };
        Self { path, base: info.dlpi_addr as usize, segments }
    }

    /// Whether an address lies in its code or data.
    pub fn holds(self, address: usize) -> bool {
        self.memory(PT_LOAD).any(|segment| segment.contains(&address))
    }

    /// Where one of the file's own addresses lies. A file may lie below the address that it was
    /// linked for, as gVisor's vDSO does.
    fn address(self, linked: u64) -> usize {
        self.base.wrapping_add(linked as usize)
    }

    /// The memory of its segments of one kind.
    pub(super) fn memory(self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(move |segment| {
            let start = self.address(segment.p_vaddr);
            start..start + segment.p_memsz as usize
        })
    }

    /// Whether the file asks for this address to be writable, at least while it is relocated.
    pub(super) fn is_data(self, address: usize) -> bool {
        let loads = self.segments.iter().filter(|segment| segment.p_type == PT_LOAD);
        let mut loads = loads.zip(self.memory(PT_LOAD));
        loads.any(|(load, memory)| load.p_flags & libc::PF_W != 0 && memory.contains(&address))
    }

    /// Its segments of notes.
    pub(super) fn notes(self) -> impl Iterator<Item = &'a [u8]> {
        let loaded = self.memory(PT_NOTE).filter(move |notes| self.holds(notes.start));
        // SAFETY: the segment is loaded.
        loaded.map(|notes| unsafe { slice::from_raw_parts(notes.start as *const u8, notes.len()) })
    }

    /// Whether these bytes are among its notes.
    pub(super) fn has_note(self, note: &[u8]) -> bool {
        self.notes().any(|notes| notes.windows(note.len()).any(|bytes| bytes == note))
    }

    /// The names of the libraries that it depends on directly.
    pub(super) fn needs(self) -> impl Iterator<Item = &'a CStr> {
        self.entries(DT_NEEDED).filter_map(move |offset| self.string(offset))
    }

    /// Whether it is what another file means by this name.
    pub(super) fn answers_to(self, name: &CStr) -> bool {
        let file_name = self.path.to_bytes().rsplit(|&byte| byte == b'/').next();
        let soname = self.entries(DT_SONAME).next().and_then(|offset| self.string(offset));
        soname == Some(name) || self.path == name || file_name == Some(name.to_bytes())
    }

    /// The address of a symbol that it exports. This does not allocate.
    pub fn exports(self, name: &CStr) -> Option<usize> {
        self.candidates(name)?.find_map(|index| {
            let (symbol, found) = self.symbol(index)?;
            (symbol.st_shndx != 0 && found == name).then(|| self.address(symbol.st_value))
        })
    }

    /// Each word that the loader fills with a symbol's address, and that symbol's name.
    pub(super) fn references(self) -> impl Iterator<Item = (usize, &'a CStr)> {
        let table = move |(start, size)| {
            let count = self.entries(size).next()? / size_of::<[u64; 3]>();
            // SAFETY: that is the table's size, and 64-bit targets' relocations have three words.
            Some(unsafe { slice::from_raw_parts(self.table::<[u64; 3]>(start)?, count) })
        };
        let tables = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)].into_iter().filter_map(table);
        tables.flatten().filter_map(move |&[offset, info, addend]| {
            let index = Some((info >> 32) as usize).filter(|&index| index != 0 && addend == 0)?;
            Some((self.address(offset), self.symbol(index)?.1))
        })
    }

    /// The indices of the symbols that may have this name.
    fn candidates(self, name: &CStr) -> Option<Range<usize>> {
        let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
            // SAFETY: the second word of the older kind of table is the number of symbols.
            return Some(0..unsafe { *self.table::<u32>(DT_HASH)?.add(1) } as usize);
        };
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, step);
        // SAFETY: the table has four words, a Bloom filter of double words, the index of each
        // bucket's first symbol, and a word for each hashed symbol, odd for a bucket's last.
        unsafe {
            let [buckets, unhashed, filter, _] =
                table.cast::<[u32; 4]>().read().map(|n| n as usize);
            let starts = table.add(4 + 2 * filter);
            let first = *starts.add((hash as usize).checked_rem(buckets)?) as usize;
            let chain = starts.add(buckets + first.checked_sub(unhashed).filter(|_| first != 0)?);
            Some(first..first + (0..).find(|&link| *chain.add(link) & 1 == 1)? + 1)
        }
    }

    /// `index` comes from one of the file's own tables.
    fn symbol(self, index: usize) -> Option<(&'a Elf64_Sym, &'a CStr)> {
        // SAFETY: the loader trusts the same index.
        let symbol = unsafe { &*self.table::<Elf64_Sym>(DT_SYMTAB)?.add(index) };
        Some((symbol, self.string(symbol.st_name as usize)?))
    }

    /// So does `offset`.
    fn string(self, offset: usize) -> Option<&'a CStr> {
        // SAFETY: the loader trusts the same offset.
        Some(unsafe { CStr::from_ptr(self.table::<c_char>(DT_STRTAB)?.add(offset)) })
    }

    /// glibc turns a table's offset into its address, unless the dynamic segment is read-only.
    fn table<T>(self, tag: u64) -> Option<*const T> {
        let place = self.entries(tag).next()?;
        let found = [place, self.address(place as u64)].into_iter().find(|&it| self.holds(it));
        Some(found? as *const T)
    }

    /// The values that the dynamic segment has for a tag.
    fn entries(self, tag: u64) -> impl Iterator<Item = usize> {
        let entries = self.memory(PT_DYNAMIC).flat_map(|segment| {
            // SAFETY: the segment is loaded, and consists of such pairs.
            unsafe { slice::from_raw_parts(segment.start as *const [u64; 2], segment.len() / 16) }
        });
        let entries = entries.take_while(|[tag, _]| *tag != 0);
        entries.filter(move |[found, _]| *found == tag).map(|&[_, value]| value as usize)
    }
}
